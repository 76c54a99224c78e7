"""The shop's HTTP client."""

import httpx

import hedgerow
import hedgerow_http

POLICY = {
    "*": hedgerow.Policy(),
    # Each checkout gets one Idempotency-Key, the same on every attempt.
    "POST /checkout/*": hedgerow.Policy(safety="keyed"),
}


def create_client(edge_url, policy=POLICY, tracer_provider=None, meter_provider=None):
    client = httpx.AsyncClient(base_url=edge_url, trust_env=False)
    return hedgerow_http.intercept_client(
        client, policy, target="edge", tracer_provider=tracer_provider, meter_provider=meter_provider
    )
