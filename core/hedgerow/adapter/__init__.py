"""What an adapter for a client library or a server is built from. Provisional: it may still change."""

from hedgerow._base.errors import blend
from hedgerow._base.outcome import GiveUp, Outcome
from hedgerow._base.wire import read_headers
from hedgerow._calling.async_driver import run_async
from hedgerow._calling.call import Call
from hedgerow._calling.client import Client
from hedgerow._calling.route import Operation
from hedgerow._calling.sender import (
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
from hedgerow._serving.answers import ErrorAnswer
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._serving.request import Request, current_request
from hedgerow._serving.server import Server, ServerOptions
from hedgerow._targets.discovery import Replicas, Resolver
from hedgerow.adapter._toolkit import now

__all__ = [
    "AsyncSender",
    "Attempt",
    "BackgroundCall",
    "BlockingSender",
    "Call",
    "CallbackSender",
    "Client",
    "Description",
    "ErrorAnswer",
    "Failure",
    "GiveUp",
    "Operation",
    "Outcome",
    "OwnError",
    "Policies",
    "Replicas",
    "Reply",
    "Request",
    "RequestDeadline",
    "Resolver",
    "Safety",
    "Sender",
    "Server",
    "ServerOptions",
    "blend",
    "current_request",
    "now",
    "read_headers",
    "run",
    "run_async",
]
