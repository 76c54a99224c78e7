"""What the calls of one request share. Each redirect hop and authentication round trip is a call."""

import contextlib
import contextvars
import math
import urllib.parse
from collections.abc import Callable
from typing import Self

from hedgerow.adapter import AsyncSender, BlockingSender, Call, now, run, run_async
from hedgerow_http._client.client import HttpClient
from hedgerow_http._client.origins import Endpoint

Locate = Callable[[], Endpoint | None]

# Set while the library works on a request, except during its calls.
current_exchange: contextvars.ContextVar["Exchange | None"] = contextvars.ContextVar(
    "hedgerow.exchange", default=None
)


class Exchange:
    """`request` identifies the caller's own request. If it is None, the first one to be sent is that.

    `locate` gives that request's endpoint. Most exchanges send no other request, and never need to ask.
    """

    wants_no_limit = False  # the caller said `timeout=None`
    auth: object = None  # what signs the caller's own request, in httpx
    _moved_to: Endpoint | None = None

    def __init__(
        self, client: HttpClient, locate: Locate | None, request: object = None, streamed: bool = True
    ) -> None:
        self.client, self.locate, self.streamed = client, locate, streamed
        self.started, self.sends = now(), 0
        self.redirected = self.ended = False
        self._request = request
        # A hook or an authentication flow is making this request, on the way to another.
        self._nested = (outer := current_exchange.get()) is not None and not outer.ended

    def __enter__(self) -> Self:
        self._token = current_exchange.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.ended = True
        current_exchange.reset(self._token)

    def limit(self) -> float:
        """The instant at which the policy's timeout ends for the caller's own request."""
        own = self.locate and self.locate()
        return self.started + ((own and self.client.policy_for(own).timeout) or math.inf)

    def is_own(self, request: object, endpoint: Endpoint) -> bool:
        if self._request is None:
            self._request = request
        return not self._nested and (request == self._request or endpoint.decoded() == self._moved_to)

    def is_foreign(self, endpoint: Endpoint) -> bool:
        """For a request that follows a redirect."""
        if (own := self.locate and self.locate()) is None:
            return True
        first, this = (self.client.operation("GET", each.origin) for each in (own, endpoint))
        return first.target != this.target

    def moved(self, endpoint: Endpoint, location: str) -> None:
        """The caller's own request is to be sent again as it is, somewhere else."""
        with contextlib.suppress(ValueError):
            url = urllib.parse.urljoin(f"{endpoint.origin}{endpoint.path}", location)
            self._moved_to = Endpoint.of(endpoint.method, url).decoded()


# A request that a fallback or an in-process application makes is no part of the exchange.


def respond(call: Call[BlockingSender]) -> object:
    token = current_exchange.set(None)
    try:
        return run(call)
    finally:
        current_exchange.reset(token)


async def respond_async(call: Call[AsyncSender]) -> object:
    token = current_exchange.set(None)
    try:
        return await run_async(call)
    finally:
        current_exchange.reset(token)
