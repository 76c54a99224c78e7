"""A request stream's bounded replay buffer, and the call that streams through it. No I/O, and no locks."""

import contextlib
import copy
import enum
from collections import deque
from collections.abc import Callable
from typing import Self

from google.protobuf.message import Message

from hedgerow.adapter import Attempt, Call, Failure, Outcome
from hedgerow_grpc._client.call import GrpcSender, Rpc, snapshot
from hedgerow_grpc._client.methods import Endpoint

# What a message is charged at least, so that empty ones cannot fill memory.
_LEAST_SIZE = 32


class Marker(enum.Enum):
    """What a stream gives when it has no message to give."""

    NO_MESSAGE = enum.auto()  # none is at hand, though one may follow
    END = enum.auto()


NO_MESSAGE, END = Marker.NO_MESSAGE, Marker.END

# A call that has failed also gives empty headers. Its status then follows within this many seconds.
STATUS_LAG = 0.1


class Cursor:
    """How far one attempt has read."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.position = 0


class Replay:
    """Messages are dropped only behind the current cursor, so an attempt that may start can send them all."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._serializer = endpoint.serializer
        self._answers_at_end = not endpoint.operation.response_streaming
        self._room = endpoint.client.replay_limit
        self._messages: deque[object] = deque()
        self._dropped = 0
        self.count = 0
        self.keeping = True
        self.complete = False
        self.cursor: Cursor | None = None

    def add(self, message: object) -> None:
        if self.keeping:
            self.keeping = False
            # What cannot be measured or copied is sent once, and grpcio says if it cannot be serialized.
            with contextlib.suppress(Exception):
                self._room -= max(self._size(message), _LEAST_SIZE)
                if self._room >= 0:
                    message = snapshot(message) if isinstance(message, Message) else copy.deepcopy(message)
                    self.keeping = True
        self._messages.append(message)
        self.count += 1

    def _size(self, message: object) -> int:
        if isinstance(message, Message):
            return message.ByteSize()
        if isinstance(message, bytes):
            return len(message)
        # An interceptor is not told the serializer.
        return len(self._serializer(message)) if self._serializer else self._room + 1

    def begin(self, attempt: Attempt) -> Cursor:
        self.cursor = Cursor(attempt)
        attempt.pause()
        return self.cursor

    def take(self, cursor: Cursor) -> object:
        """The current cursor's next message, `END`, or `NO_MESSAGE` if the caller has yet to give it."""
        while not self.keeping and self._dropped < cursor.position:
            self._messages.popleft()
            self._dropped += 1
        if cursor.position == self.count and not self.complete:
            if self._answers_at_end:
                cursor.attempt.pause()
            return NO_MESSAGE
        cursor.attempt.resume()
        if cursor.position == self.count:
            return END
        cursor.position += 1
        return self._messages[cursor.position - 1 - self._dropped]


class StreamSender(GrpcSender[Rpc]):
    """Retried until the server's first response: headers that are not empty, or a message."""

    replay: Replay | None = None

    def prepare(self, call: Call[Self]) -> None:
        self.attempts: dict[int | None, Attempt] = {}
        self.headed: Attempt | None = None  # the running attempt, if it got empty headers
        self._may_repeat = call.may_repeat
        if self.endpoint.operation.request_streaming:
            self.replay = Replay(self.endpoint)
            self.replay.keeping = call.may_repeat
        else:
            self.request = snapshot(self.request)

    def retire(self, attempt: Attempt | None = None) -> None:
        """The attempt is over. Its cursor must stop before the engine asks whether another can follow."""
        self.headed = None
        if self.replay is not None:
            self.replay.cursor = None
            if attempt is not None and self._may_repeat and not self.replay.keeping:
                attempt.commit()

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        self.retire(attempt)
        return super().classify(attempt, error)

    def timed_out(self, attempt: Attempt, message: str) -> Failure:
        self.retire(attempt)
        return super().timed_out(attempt, message)

    def accepted(self) -> None:
        """An attempt has won, so nothing more need be kept for another."""
        if self.replay is not None:
            self.replay.keeping = False

    def on_expiry(self, number: int | None, callback: Callable[[], object]) -> None:
        """Say how to end the winner's stream at a deadline that grpcio was not given."""
        if (attempt := self.attempts.get(number)) is not None:
            attempt.on_expiry(callback)

    def end_stream(self, number: int | None, error: Exception | None, *, cancelled: bool) -> Exception | None:
        """The winner's stream has ended. Give the error for the caller."""
        attempt = self.attempts.pop(number, None)
        if attempt is None:
            return error
        self.endpoint.release(attempt)
        if cancelled or error is None:
            attempt.finish(Outcome("cancelled") if cancelled else None)
            return error
        attempt.finish(failure := GrpcSender.classify(self, attempt, error))
        return failure.error
