"""Deadline scopes."""

import asyncio
import concurrent.futures

import pytest
from opentelemetry import trace

import hedgerow
from hedgerow.testing import virtual_clock


def test_scopes_nest_and_only_shrink():
    assert hedgerow.remaining() is None
    with virtual_clock() as clock, hedgerow.deadline(10):
        with hedgerow.deadline(60), hedgerow.deadline(None):
            assert 9 < hedgerow.remaining() <= 10
        with hedgerow.deadline(1):
            hedgerow.check()
            clock.advance(2)
            assert hedgerow.remaining() == 0
            with pytest.raises(TimeoutError):
                hedgerow.check()
            with hedgerow.detached():
                assert hedgerow.remaining() is None
        assert 7 < hedgerow.remaining() <= 8
    assert hedgerow.remaining() is None


async def test_async_with_cancels_the_block_at_the_shortest_deadline():
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0.02):
        async with hedgerow.deadline(60), hedgerow.deadline(60):
            await asyncio.sleep(30)
    assert asyncio.current_task().cancelling() == 0


async def test_a_block_that_ends_in_time_leaves_no_timer():
    async with hedgerow.deadline(0.02):
        pass
    await asyncio.sleep(0.05)
    assert asyncio.current_task().cancelling() == 0


async def test_another_cancellation_stays_one():
    async def wait():
        async with hedgerow.deadline(30):
            await asyncio.sleep(30)

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


def test_a_pools_jobs_inherit_the_deadline_and_the_trace(spans):
    def look(_=None):
        return hedgerow.remaining() is not None, trace.get_current_span().is_recording()

    with hedgerow.ThreadPoolExecutor(1) as ours, concurrent.futures.ThreadPoolExecutor(1) as plain:
        with hedgerow.deadline(60), spans.provider.get_tracer("test").start_as_current_span("outer"):
            assert [ours.submit(look).result(), *ours.map(look, [1])] == [(True, True)] * 2
            assert plain.submit(look).result() == (False, False)
        assert ours.submit(look).result() == (False, False)
