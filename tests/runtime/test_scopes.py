"""Deadline scopes."""

import asyncio

import pytest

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
