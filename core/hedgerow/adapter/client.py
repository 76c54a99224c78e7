"""For an adapter of a client library."""

from hedgerow._base import repairs, wire
from hedgerow._base.errors import blend, needs_extra
from hedgerow._base.outcome import GRPC_CODES, GiveUp, Outcome, mark, marked
from hedgerow._base.validation import check_count
from hedgerow._calling.async_driver import run_async
from hedgerow._calling.call import Call
from hedgerow._calling.client import Client
from hedgerow._calling.route import Operation
from hedgerow._calling.sender import (
    DEFAULT_TIMEOUT,
    AsyncSender,
    Attempt,
    BlockingSender,
    CallbackSender,
    Description,
    Failure,
    OwnError,
    Reply,
    Sender,
)
from hedgerow._calling.thread_driver import BackgroundCall, run
from hedgerow._policy.patterns import Policies
from hedgerow._policy.settings import Safety
from hedgerow._runtime.tools import Timer, call_later, from_finalizer, in_thread, now, within
from hedgerow._targets.discovery import Dns, Replicas, Resolver

__all__ = [
    "DEFAULT_TIMEOUT",
    "GRPC_CODES",
    "AsyncSender",
    "Attempt",
    "BackgroundCall",
    "BlockingSender",
    "Call",
    "CallbackSender",
    "Client",
    "Description",
    "Dns",
    "Failure",
    "GiveUp",
    "Operation",
    "Outcome",
    "OwnError",
    "Policies",
    "Replicas",
    "Reply",
    "Resolver",
    "Safety",
    "Sender",
    "Timer",
    "blend",
    "call_later",
    "check_count",
    "from_finalizer",
    "in_thread",
    "mark",
    "marked",
    "needs_extra",
    "now",
    "repairs",
    "run",
    "run_async",
    "wire",
    "within",
]
