"""Deadlines, the retry budget and attempt spans for boto3 and botocore.

botocore runs the loop of attempts, so its events drive the call, in place of one of Hedgerow's drivers.
"""

import contextlib
import functools
import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack

from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded, blend, needs_extra
from hedgerow._base.outcome import Outcome, Result
from hedgerow._base.patching import wrap
from hedgerow._base.validation import check_keywords
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.call import Call
from hedgerow._calling.client import Client, ClientOptions
from hedgerow._calling.route import Operation, Route
from hedgerow._calling.sender import Attempt, Description, Failure, OwnError, Reply, Sender
from hedgerow._policy.patterns import Policies
from hedgerow._policy.settings import Policy, Retry
from hedgerow._runtime.scope import deadline, detached, remaining

with needs_extra("botocore"):
    from botocore import exceptions
    from botocore.client import BaseClient

    from hedgerow_http._botocore import internals

__all__ = ["intercept_client"]

AnyClient = TypeVar("AnyClient")

# Most of AWS's protocols send every call as a POST, so only its name tells a read.
_READ = re.compile(r"(Batch|Transact)?(Get|Head|List|Describe|Query|Scan|Search)([A-Z]|$)")
# It leaves the number of attempts, and the waits between them, to botocore.
_BOTOCORES_RETRY = Retry(attempts=1000, initial_backoff=0)
# The seconds for removing the parts of an upload that ran out of time. S3 charges for them until then.
_TIME_TO_ABORT = 5.0


class _Client(Client):
    def route(self, operation: Operation, path: str | None, changes: Mapping[str, Any] | None) -> Route:
        """With changes, each call gets a route of its own."""
        ours: dict[str, Any] = {"hedge": None, "fallback": None}
        if self.automatic:
            ours |= {"retry": _BOTOCORES_RETRY, "budget": None}
        elif super().route(operation, path, changes).policy.retry is Policy.retry:  # the user stated none
            ours["retry"] = _BOTOCORES_RETRY
        return super().route(operation, path, {**(changes or {}), **ours})


def _describe(client: Any, name: str) -> tuple[Client, Description]:
    model, name = client.meta.service_model, name.rpartition("/")[2]
    if name not in model.operation_names:
        raise ConfigError(
            f"a call is named as '{model.service_name}/{model.operation_names[0]}', not {name!r}"
        )
    # botocore repeats writes too, and judges for itself when that is safe.
    operation = Operation(
        f"{model.service_name}/{name}",
        client.meta.endpoint_url,
        declared="read" if _READ.match(name) else "idempotent",
    )
    return client._hedgerow, Description(operation, default_timeout=None)


class _Sender(Sender):
    def __init__(self, client: Client, name: str, request: Any) -> None:
        self.own_retries = client.automatic is not None
        self._name, self._request = name, request
        self._host = urllib.parse.urlsplit(request.url)

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        unsent = isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError)
        result: Result = "local"
        if isinstance(error, exceptions.ConnectTimeoutError | exceptions.ReadTimeoutError):
            result = "timeout"
        elif isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            result = "lost"
        if result != "local" and attempt.time_left() <= 0:
            result, cause, error = "timeout", error, self.own_error(DeadlineExceeded, "")
            error.__cause__ = cause
        return Failure(Outcome(result, unsent=unsent), error)

    def own_error(self, kind: OwnError, message: str) -> Exception:
        """botocore's errors word their own messages, and a note says the rest."""
        theirs = exceptions.EndpointConnectionError if kind is CircuitOpen else exceptions.ReadTimeoutError
        error: Exception = blend(theirs, kind)(endpoint_url=f"{self._host.scheme}://{self._host.netloc}")
        return error

    def request_headers(self) -> Mapping[str, Any]:
        return {name.lower(): value for name, value in self._request.headers.items()}

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        port = self._host.port or (443 if self._host.scheme == "https" else 80)
        address = {"server.address": self._host.hostname, "server.port": port}
        return {"rpc.system.name": "aws-api", "rpc.method": self._name, **address}


def _start_attempt(client: Any, request: Any, operation_name: str, **event: object) -> None:
    """The request has just been signed. Its `context` is the same for all the attempts of a call."""
    if "_hedgerow" not in vars(client):
        return
    if (call := request.context.get("hedgerow_call")) is None:
        owner, description = _describe(client, operation_name)
        with contextlib.ExitStack() as scope:
            if operation_name == "AbortMultipartUpload" and remaining() == 0:
                scope.enter_context(detached())
                scope.enter_context(deadline(_TIME_TO_ABORT))
            call = Call(owner, description, _Sender(owner, description.operation.name, request))
        request.context["hedgerow_call"] = call
        call.begin()
    while (attempt := call.start_attempt()) is None:
        if call.stop_reason is not None:
            del request.context["hedgerow_call"]
            call.result()
            raise call.sender.own_error(DeadlineExceeded, "")  # botocore cannot go back to an earlier answer
        call.waiter.sleep(call.pause())
    request.context["hedgerow_attempt"] = attempt
    for name, value in attempt.headers().items():
        if name not in request.headers:  # which the signature may cover
            request.headers[name] = value


def _emit(emit: Callable[..., list[Any]], event_name: str, **event: Any) -> list[Any]:
    """A handler of `needs-retry` cannot see what botocore's own decides, so this stands around them all."""
    context = event["request_dict"]["context"] if event_name.startswith("needs-retry.") else {}
    if (attempt := context.pop("hedgerow_attempt", None)) is None:
        return emit(event_name, **event)
    error, answers = event["caught_exception"], []
    try:
        answers = emit(event_name, **event)
    except Exception as raised:  # the legacy mode's way to give up
        error = raised
    wait = next((answer for _, answer in answers if answer is not None), False)
    call, response = attempt.call, event["response"] and event["response"][0]
    if not wait:
        call.route.attempts = attempt.number
    call.end_attempt(attempt, _ending(attempt, response, error, wait or None))
    if call.stop_reason is None:
        return answers
    del context["hedgerow_call"]
    call.result()
    # A wait of 0 is no retry, but a redirect to another region, which starts a new call.
    return [] if wait else answers


def _ending(
    attempt: LiveAttempt, response: Any, error: Exception | None, wait: float | None
) -> Reply | Failure:
    """`wait` is botocore's backoff, if it wants to retry. The engine hears only of one that is too long."""
    too_long = wait if wait and wait >= attempt.call.time_left() else None
    if error is not None:
        outcome, error = attempt.call.sender.classify(attempt, error)
        result = "raised" if wait and outcome.result == "local" else outcome.result
        return Failure(Outcome(result, unsent=outcome.unsent, wait=too_long), error)
    status = response.status_code
    if wait is None:
        return Reply(Outcome("ok" if status < 400 else "status", status), response)
    # A 429 would join Hedgerow's line, on top of botocore's own pacing.
    return Reply(Outcome("status", None if status == 429 else status, too_long, retry=True), response)


def _abandon(context: dict[str, Any], **event: object) -> None:
    """An error has ended the call between our events, as when a body cannot be rewound."""
    if (call := context.pop("hedgerow_call", None)) is not None:
        call.abandon()


def _download(client: object, download: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """boto3 retries any timeout in a download, and then raises an error of its own around the last."""
    try:
        return download(*args, **kwargs)
    except Exception as error:
        if isinstance(last := getattr(error, "last_exception", None), DeadlineExceeded):
            raise last from None
        raise


def intercept_client(
    client: AnyClient,
    policy: Policies = None,
    *,
    target: str | None = None,
    **options: Unpack[ClientOptions],
) -> AnyClient:
    """Add deadlines, the retry budget and spans to a boto3 client, which is changed in place and returned.

    botocore still signs each attempt, and decides what to retry and when. A policy can only veto a retry.

    Args:
        client: A client of boto3 or botocore. For a boto3 resource, give `resource.meta.client`.
        policy: One `Policy`, or a mapping from a pattern such as "s3/PutObject" or "s3/*" to a `Policy`.
        target: The dependency's name, in place of the client's endpoint.
        options: The keywords that every client takes, such as `tracer_provider`.
    """
    check_keywords("intercept_client", options, ClientOptions)
    if not isinstance(client, BaseClient) or hasattr(type(client), "__aenter__"):
        raise ConfigError(
            f"client must be a blocking client of boto3 or botocore, not {type(client).__name__}"
        )
    if undo := vars(client).get("_hedgerow_undo"):
        undo(client)
    if "_hedgerow" in vars(client):
        raise ConfigError("this client is already intercepted")
    ours = _Client(policy, blocking=True, target=target, **options)
    events = client.meta.events
    if "emit" not in vars(events):  # `instrument` may have added these already
        events.register_last("request-created", functools.partial(_start_attempt, client))
        events.register("after-call-error", _abandon)
        events.emit = functools.partial(_emit, events.emit)
        internals.hold_to_deadlines(client)
    for name in ("download_file", "download_fileobj"):
        if hasattr(client, name):
            wrap(client, name, _download)
    vars(client).update(_hedgerow=ours, _hedgerow_describe=functools.partial(_describe, client))
    return client
