"""A request stream's bounded replay buffer, and the call that streams through it. No I/O, and no locks."""

import copy
from collections import deque
from typing import Any

from google.protobuf.message import Message

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome
from hedgerow._calling.engine import Attempt
from hedgerow_grpc._client.call import Endpoint, GrpcCall, snapshot

# What a message is charged at least, so that empty ones cannot fill memory.
_LEAST_SIZE = 32

# In `attempt.value`: the server's first response was its headers, or the end of the stream.
HEADERS: Any = object()
END: Any = object()

# Empty headers look the same as a failure, whose status follows within this time.
STATUS_LAG = 0.1


class Cursor:
    """How far one attempt has read."""

    def __init__(self) -> None:
        self.position = 0


class Replay:
    """Messages are dropped only behind the current cursor, so an attempt that may start can send them all."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._serializer = endpoint.serializer
        self._answers_at_end = not endpoint.response_streaming
        self._room = endpoint.client.replay_limit
        self._messages: deque[Any] = deque()
        self._dropped = 0
        self.count = 0
        self.keeping = True
        self.complete = False
        self.cursor: Cursor | None = None
        # Since when the attempt has been waiting for the server, not for the caller's next message.
        self.waiting_since: float | None = None

    def add(self, message: Any) -> None:
        if self.keeping:
            self._room -= max(self._size(message), _LEAST_SIZE)
            self.keeping = self._room >= 0
        if self.keeping:
            message = snapshot(message) if isinstance(message, Message) else copy.deepcopy(message)
        self._messages.append(message)
        self.count += 1

    def _size(self, message: Any) -> int:
        if isinstance(message, Message):
            return message.ByteSize()
        if isinstance(message, bytes):
            return len(message)
        # An interceptor is not told the serializer. What cannot be measured is not kept.
        return len(self._serializer(message)) if self._serializer else self._room + 1

    def begin(self) -> Cursor:
        self.cursor = Cursor()
        self.waiting_since = None
        return self.cursor

    def take(self, cursor: Cursor) -> Any:
        """The current cursor's next message, `END`, or None if the caller has yet to give it."""
        while not self.keeping and self._dropped < cursor.position:
            self._messages.popleft()
            self._dropped += 1
        if cursor.position == self.count and not self.complete:
            if self._answers_at_end:
                self.waiting_since = None
            return None
        self.waiting_since = clock.now()
        if cursor.position == self.count:
            return END
        cursor.position += 1
        return self._messages[cursor.position - 1 - self._dropped]


class StreamingCall(GrpcCall):
    """Retried until the server's first response: headers that are not empty, or a message."""

    times_itself = False
    has_body = True
    replay: Replay | None = None

    def prepare(self) -> None:
        self.can_fall_back = not self.endpoint.response_streaming
        if self.endpoint.request_streaming:
            self.replay = Replay(self.endpoint)
            self.replay.keeping = self.engine.route.attempts > 1
        else:
            self.request = snapshot(self.request)

    def expiry(self, attempt: Attempt) -> float:
        limit = self.engine.route.policy.attempt_timeout
        if limit is None:
            return NEVER
        if self.replay is None:
            return attempt.started + limit
        return max(self.replay.waiting_since or clock.now(), attempt.started) + limit

    def retire(self) -> None:
        """The attempt is over. Its cursor must stop before the engine asks whether another can follow."""
        if self.replay is not None:
            self.replay.cursor = None
            self.engine.replayable &= self.replay.keeping or self.engine.route.attempts == 1

    def end_attempt(self, attempt: Attempt, outcome: Outcome) -> bool:
        if outcome.result != "ok":
            self.retire()
        elif self.replay is not None:
            self.replay.keeping = False
        return super().end_attempt(attempt, outcome)
