"""Every use of the private parts of botocore: the repair "botocore sockets".

No event tells which socket a request gets, and botocore's timeouts apply to each read.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from botocore.exceptions import HTTPClientError
from opentelemetry import context

from hedgerow import DeadlineExceeded, ThreadPoolExecutor
from hedgerow.adapter._toolkit import from_finalizer, repairs, wrap
from hedgerow_http._client.progress import current_progress
from hedgerow_http._client.sockets import SocketDeadline
from hedgerow_http._urllib3.internals import Urllib3Progress, watch_pool


def hold_to_deadlines(client: Any) -> None:
    if repairs.works("botocore sockets") and repairs.works("urllib3 pool"):
        wrap(client._endpoint.http_session, "send", _send)
        wrap(client._endpoint.http_session, "_setup_ssl_cert", _found_pool)
    with contextlib.suppress(ImportError):
        from s3transfer.futures import BoundedExecutor

        # `upload_file` and its like make their calls on these threads, which must inherit the deadline.
        if getattr(BoundedExecutor, "EXECUTOR_CLS", None) is ThreadPoolExecutor.__base__:
            BoundedExecutor.EXECUTOR_CLS = ThreadPoolExecutor


def _found_pool(session: object, set_up: Callable[..., object], pool: object, *args: object) -> object:
    watch_pool(pool)
    return set_up(pool, *args)


def _send(session: object, send: Callable[[Any], Any], request: Any) -> Any:
    if (attempt := (getattr(request, "context", None) or {}).get("hedgerow_attempt")) is None:
        return send(request)
    progress = Urllib3Progress(attempt)
    progress.deadline = deadline = SocketDeadline(attempt.time_left)
    token, traced = current_progress.set(progress), context.attach(attempt.context or context.get_current())
    try:
        response = send(request)
        if deadline.expired:  # what was cut short can look whole
            raise HTTPClientError(error="the response was cut short")
    except BaseException as error:
        deadline.cancel()
        if not isinstance(error, Exception):  # botocore emits no event for it
            attempt.call.abandon()
        raise
    finally:
        context.detach(traced)
        current_progress.reset(token)
    if response.raw.connection is None:  # its body has been read
        deadline.cancel()
        return response
    if response.status_code < 300:
        attempt.responded()
    weakref.finalize(response.raw, from_finalizer, deadline.cancel)

    def read(raw: Any, read_body: Callable[..., bytes], *args: object, **kwargs: object) -> bytes:
        try:
            return read_body(*args, **kwargs)
        finally:
            if deadline.expired:
                raw.close()
                raise attempt.call.sender.own_error(DeadlineExceeded, "")
            if raw.isclosed():
                deadline.cancel()

    wrap(response.raw, "read", read, weak=True)
    return response
