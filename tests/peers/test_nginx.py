"""Our HTTP clients meet nginx's rate limiter."""

import asyncio

import pytest

from hedgerow import Policy, RateLimit
from tests.support import Stopwatch, adapters, free_port, program, wait_for_port

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    limit_req_zone $binary_remote_addr zone=callers:1m rate={rate};
    server {{
        listen 127.0.0.1:{port};
        location / {{
            limit_req zone=callers;
            limit_req_status 429;
            add_header Retry-After "{hint}" always;
            proxy_pass {upstream};
        }}
    }}
}}
"""


@pytest.fixture
def limited(launch, connect, witness, tmp_path):
    """Gives a client of nginx that has just used up its allowance. nginx leaves out an empty hint."""

    async def start(rate, hint="", policy=None):
        port, path = free_port(), tmp_path / "nginx.conf"
        path.write_text(CONFIGURATION.format(port=port, rate=rate, hint=hint, upstream=witness.address))
        launch(program("nginx", "/usr/sbin"), "-p", tmp_path, "-c", path, "-e", "stderr")
        await asyncio.to_thread(wait_for_port, port)
        client = connect(policy, to=[f"http://127.0.0.1:{port}"])
        assert (await client.read()).answer == "ok"
        return client

    return start


def statuses(spans):
    return [span.attributes["http.response.status_code"] for span in spans.attempts]


@pytest.mark.parametrize("adapter", adapters.HTTP)
async def test_a_bare_429_is_waited_out_and_the_write_runs_once(limited, witness, spans):
    client = await limited("1r/s", policy=Policy(rate_limit=RateLimit()))
    assert (await client.write("order")).text == "order"
    assert statuses(spans) == [200, 429, 200]
    assert [arrival.body for arrival in witness.arrivals[1:]] == [["order"]]


@pytest.mark.parametrize("adapter", ["httpx-async", "requests"])
async def test_retry_after_is_waited_out(limited, spans):
    client = await limited("30r/m", hint=2)
    assert (await client.read()).answer == "ok"
    assert statuses(spans) == [200, 429, 200]


@pytest.mark.parametrize("adapter", ["httpx-async", "requests"])
async def test_a_wait_that_does_not_fit_is_not_slept(limited, spans):
    client = await limited("1r/m", hint=60, policy=Policy(timeout=20))
    watch = Stopwatch()
    assert (await client.read()).answer == "rate_limited"
    assert watch.seconds < 10 and statuses(spans) == [200, 429]


@pytest.mark.parametrize("adapter", ["httpx-async", "httpx2-async"])
async def test_reads_ride_out_nginxs_routine_goaway(adapter, launch, connect, witness, tmp_path):
    port, path = free_port(), tmp_path / "nginx.conf"
    text = CONFIGURATION.format(port=f"{port} http2", rate="1r/s", hint="", upstream=witness.address)
    path.write_text(
        text.replace("limit_req zone=callers;", "").replace("server {", "server { keepalive_requests 25;")
    )
    launch(program("nginx", "/usr/sbin"), "-p", tmp_path, "-c", path, "-e", "stderr")
    await asyncio.to_thread(wait_for_port, port)
    plain = adapters.plain_http_client(adapter, http1=False, http2=True)
    client = connect(Policy(timeout=10), to=[f"http://127.0.0.1:{port}"], client=plain)
    replies = [reply for _ in range(30) for reply in await asyncio.gather(*(client.read() for _ in range(4)))]
    assert [reply.error for reply in replies if reply.answer != "ok"] == []
