"""Notices that a client has left, without taking any message from the application."""

import asyncio
from collections import deque
from collections.abc import Callable

from hedgerow._runtime.scope import current_scope
from hedgerow._serving.request import Request
from hedgerow_http._asgi.messages import Message, Receive


class DisconnectWatch:
    """`receive` stands in for the server's. At most one chunk of the body is ever read ahead."""

    # The application has asked for a message after the body, which can only be a disconnect.
    app_listens = False
    app_was_told = False
    _body_taken = False

    def __init__(self, receive: Receive, request: Request) -> None:
        self._request = request
        self._receive = receive
        self._turn = asyncio.Lock()
        self._ahead: deque[Message] = deque()
        self._left = False
        self._task: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        self.app_listens = self._body_taken
        try:
            if self._ahead:
                message = self._ahead.popleft()
            else:
                async with self._turn:
                    message = self._ahead.popleft() if self._ahead else await self._read()
        except asyncio.CancelledError:
            self.app_listens = False
            raise
        self._body_taken = not message.get("more_body")
        if message["type"] == "http.disconnect" and not current_scope.get().detached:
            await self._request.detached_work()  # Django cancels its view on this message
        self.app_was_told = message["type"] == "http.disconnect"
        return message

    async def _read(self) -> Message:
        if self._left:
            return {"type": "http.disconnect"}
        message = await self._receive()
        self._left = message["type"] == "http.disconnect"
        return message

    def start(self, on_disconnect: Callable[[], None]) -> None:
        self._task = asyncio.create_task(self._watch(on_disconnect))

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _watch(self, on_disconnect: Callable[[], None]) -> None:
        while not self._left:
            if self._ahead and (len(self._ahead) > 1 or self._ahead[0].get("more_body")):
                await asyncio.sleep(0.05)  # for the application to take it
                continue
            async with self._turn:
                message = await self._read()
                if not self._left:
                    self._ahead.append(message)
            await asyncio.sleep(0)
        on_disconnect()
