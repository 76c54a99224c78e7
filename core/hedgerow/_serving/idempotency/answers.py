"""What a keyed request can be answered with: a handler's answer, or a problem of our own."""

import dataclasses
import json
from collections.abc import Sequence
from typing import NamedTuple

from hedgerow._base.outcome import Status

Pairs = Sequence[tuple[str, str]]


@dataclasses.dataclass(frozen=True, slots=True)
class Answer:
    """A handler's answer. Bytes in `headers` and `trailers` are held as Latin-1."""

    status: Status
    body: bytes = b""
    headers: Pairs = ()
    trailers: Pairs = ()
    details: str = ""
    message_type: str = ""


class Problem(NamedTuple):
    """An answer of our own, given in place of running the handler. `headers` are trailers on gRPC."""

    http_status: int
    grpc_code: str
    detail: str
    wait: float | None = None
    stop: bool = False
    unprocessed: bool = False
    headers: Pairs = ()


def _final(detail: str) -> Problem:
    return Problem(500, "UNKNOWN", f"{detail} It will not run again under this idempotency key.", stop=True)


BAD_KEY = Problem(
    400, "INVALID_ARGUMENT", "Send one idempotency key, of 1 to 255 printable ASCII characters."
)
NO_CALLER = Problem(403, "UNAUTHENTICATED", "An idempotency key is accepted only from a known caller.")
RUNNING = Problem(409, "ABORTED", "A request with this idempotency key is still running.")
REUSED = Problem(422, "INVALID_ARGUMENT", "This idempotency key was used for a different request.")
# The key's earlier request was redirected, so this different one may be the client following the redirect.
REDIRECTED = REUSED._replace(detail="This idempotency key has been redirected too often.")
NO_STORE = Problem(
    503, "UNAVAILABLE", "The store of idempotency keys is unavailable.", wait=1.0, unprocessed=True
)
TOO_LATE = Problem(504, "DEADLINE_EXCEEDED", "The deadline passed before the request could be handled.")
UNKNOWN = _final("Request outcome unknown: its handler failed or its worker was lost.")
TOO_LARGE = _final("The request was handled, but its answer was too large to store.")
UNREADABLE = _final("The request was seen before, but this server cannot read the format of its record.")

# What a record holds in place of an answer.
NO_ANSWER = b'{"outcome": "unknown"}\n'
OVERSIZED = b'{"outcome": "too_large"}\n'

_FIELDS = [field.name for field in dataclasses.fields(Answer) if field.name != "body"]


def encode(answer: Answer) -> bytes:
    """A line of JSON, then the body."""
    head = {"outcome": "answered"} | {name: getattr(answer, name) for name in _FIELDS}
    return b"%b\n%b" % (json.dumps(head).encode(), answer.body)


def decode(stored: bytes) -> Answer | Problem:
    line, _, body = stored.partition(b"\n")
    try:
        head = json.loads(line)
        if head["outcome"] == "answered":
            return Answer(body=body, **{name: head[name] for name in _FIELDS})
        return {"unknown": UNKNOWN, "too_large": TOO_LARGE}[head["outcome"]]
    except (ValueError, KeyError, TypeError):
        return UNREADABLE
