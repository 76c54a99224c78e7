"""What a server adapter is built from: one `Server`, and a `Request` for each request that it gets."""

from hedgerow._base.errors import needs_extra
from hedgerow._policy.settings import Safety
from hedgerow._serving.answers import ErrorAnswer
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._serving.headers import read_headers
from hedgerow._serving.request import Request, current_request
from hedgerow._serving.server import Server, ServerOptions

__all__ = [
    "ErrorAnswer",
    "Request",
    "RequestDeadline",
    "Safety",
    "Server",
    "ServerOptions",
    "current_request",
    "needs_extra",
    "read_headers",
]
