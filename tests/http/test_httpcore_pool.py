"""httpcore 1.0 keeps a place in its pool for ever if a request is cancelled at the wrong step.

Deadlines and hedges cancel requests all the time, so we must not let that drain the pool.
"""

import asyncio

import pytest

from tests.support import adapters


@pytest.mark.parametrize("adapter", ["httpx-async", "httpx2-async"])
async def test_a_request_that_is_cancelled_at_any_step_gives_back_its_connection(adapter, connect):
    library = adapters.httpx2 if "2" in adapter else adapters.httpx
    limits = library.Limits(max_connections=1, max_keepalive_connections=0)
    client = connect(client=adapters.plain_http_client(adapter, limits=limits, timeout=1))
    for steps in range(60):
        request = asyncio.create_task(client.read("a"))
        for _ in range(steps):
            await asyncio.sleep(0)
        request.cancel()
        await asyncio.wait([request])
        assert (await client.read()).answer == "ok", f"after a cancel at step {steps}"
