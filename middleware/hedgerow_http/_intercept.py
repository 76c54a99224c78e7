"""`intercept_client`: finds the adapter for a client without importing any library that is not in use."""

import functools
import sys
from collections.abc import Sequence
from typing import TypeVar

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import ConfigError
from hedgerow.adapter import Client, Policies

AnyClient = TypeVar("AnyClient")

_MARK = "_hedgerow_intercepted"


def intercept_client(
    client: AnyClient,
    policy: Policies = None,
    *,
    replicas: Sequence[str] | None = None,
    target: str | None = None,
    call_spans: bool = True,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> AnyClient:
    """Apply a policy to every request of an httpx or httpx2 client, or of a `requests.Session`.

    The client is changed in place and returned, with all its settings. Requests to its `base_url` are spread
    over `replicas`; without a `base_url`, requests to any of them are. `target` names the dependency.
    """
    if getattr(client, _MARK, False):
        raise ConfigError("this client is already intercepted; a second layer would multiply its retries")
    core = functools.partial(
        Client,
        policy,
        target=target,
        call_spans=call_spans,
        tracer_provider=tracer_provider,
        meter_provider=meter_provider,
    )
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(client, library.Client | library.AsyncClient):
            from hedgerow_http._httpx import transport

            transport.intercept(library, client, core(blocking=isinstance(client, library.Client)), replicas)
            break
    else:
        if "requests" not in sys.modules or not isinstance(client, sys.modules["requests"].Session):
            raise ConfigError(
                f"client must be an httpx or httpx2 client, or a requests.Session, not {client!r}"
            )
        from hedgerow_http._requests import session

        session.intercept(client, core(blocking=True), replicas)
    setattr(client, _MARK, True)
    return client
