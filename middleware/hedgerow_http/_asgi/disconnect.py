"""Notices that a client has left, without taking any message from the application."""

import asyncio
from collections import deque
from collections.abc import Callable

from hedgerow.adapter import Request
from hedgerow_http._asgi.messages import Message, Receive
from hedgerow_http._django.internals import called_by_django
from hedgerow_http._stopping.internals import cancelling_would_harm

_POLL = 0.05


class DisconnectWatch:
    """`receive` stands in for the server's. At most one chunk of the body is ever read ahead."""

    # The application has asked for a message after the body, which can only be a disconnect.
    app_listens = False
    app_was_told = False
    on_body_end: Callable[[], None] | None = None
    answered_for: asyncio.Task[object] | None = None  # the handler, once we have answered in its place
    _body_taken = False
    _left = False
    task: asyncio.Task[None] | None = None

    def __init__(self, receive: Receive, request: Request) -> None:
        self._request = request
        self._receive = receive
        self._turn = asyncio.Lock()
        self._ahead: deque[Message] = deque()

    async def receive(self) -> Message:
        self.app_listens = self._body_taken
        try:
            if self._ahead:
                message = self._ahead.popleft()
            else:
                async with self._turn:
                    message = self._ahead.popleft() if self._ahead else await self._read()
            if message["type"] != "http.disconnect":
                self._body_taken = not message.get("more_body")
                return message
            # Django cancels its view on this message, which must wait if the view is a write.
            while self._body_taken and called_by_django() and (delay := self._delay()):
                await asyncio.sleep(delay)
        except asyncio.CancelledError:
            self.app_listens = False
            raise
        self.app_was_told = True
        return message

    def _delay(self) -> float:
        """Our own 504 also ends in a disconnect, which must not make Django drop a view's thread."""
        delay = self._request.deadline.grace_delay()
        return delay or (_POLL if self.answered_for and cancelling_would_harm(self.answered_for) else 0.0)

    async def _read(self) -> Message:
        if self._left:
            return {"type": "http.disconnect"}
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._left = True
            self._request.deadline.caller_left()
        elif self._request.awaits_body and self.on_body_end and not message.get("more_body"):
            self.on_body_end()
        return message

    def start(self, on_disconnect: Callable[[], None]) -> None:
        if self.task is None:
            self.task = asyncio.create_task(self._watch(on_disconnect))

    def stop(self) -> None:
        if self.task is not None:
            self.task.cancel()

    async def _watch(self, on_disconnect: Callable[[], None]) -> None:
        while not self._left:
            if self._ahead and (len(self._ahead) > 1 or self._ahead[0].get("more_body")):
                await asyncio.sleep(_POLL)  # for the application to take it
                continue
            async with self._turn:
                message = await self._read()
                if not self._left:
                    self._ahead.append(message)
            await asyncio.sleep(0)
        on_disconnect()
