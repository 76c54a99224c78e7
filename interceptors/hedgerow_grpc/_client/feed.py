"""A blocking request stream, shared out to the threads on which grpcio reads each attempt's."""

import queue
import threading
from collections.abc import Iterator

from hedgerow_grpc._client.replay import END, NO_MESSAGE, STATUS_LAG, Cursor, Replay


class Feed:
    """Gives each attempt's thread the caller's messages. The caller's iterator is read once, on demand."""

    def __init__(self, replay: Replay, source: Iterator[object]) -> None:
        self.changed = threading.Condition()
        self._replay = replay
        self._source = source
        self._pulling = False
        self._failure: Exception | None = None

    def messages(self, cursor: Cursor, over: "queue.SimpleQueue[bool]") -> Iterator[object]:
        while (message := self._next(cursor)) is not END:
            if message is NO_MESSAGE:
                # Ending the iterator tells the server that the upload is whole, so wait for the cancel.
                try:
                    cancelled = over.get()
                    while not cancelled:  # its handle may be about to arrive
                        cancelled = over.get(timeout=STATUS_LAG * 5)
                except queue.Empty:
                    raise RuntimeError("the attempt was abandoned") from None  # the only way left to end it
                return
            yield message

    def _next(self, cursor: Cursor) -> object:
        replay = self._replay
        with self.changed:
            while replay.cursor is cursor:
                if (message := replay.take(cursor)) is not NO_MESSAGE:
                    return message
                if self._failure is not None:
                    raise self._failure
                if self._pulling:
                    self.changed.wait()
                else:
                    self._pull()
        return NO_MESSAGE

    def _pull(self) -> None:
        self._pulling = True
        try:
            self.changed.release()
            try:
                message = next(self._source, END)
            finally:
                self.changed.acquire()
            if message is END:
                self._replay.complete = True
            else:
                self._replay.add(message)
        except Exception as error:
            self._failure = error
        finally:
            self._pulling = False
            self.changed.notify_all()
