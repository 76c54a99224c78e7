"""The queues in front of the handlers: that of a thread pool, and that of an event loop.

Either may stand for a second, so that a burst or a pause passes. After that it is kept short.
"""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import Callable

# How long a queue may stand, and how many requests must join it, before it is more than chance.
_GRACE, _EVIDENCE = 1.0, 32
# The seconds of work that may wait, once the server is overloaded.
_TARGET = 0.1
# A door stays on guard for this long after it last refused a first attempt.
_ALERT = 1.0


class Door:
    def __init__(self) -> None:
        self.refused_at = self._first_refused_at = -math.inf

    def fits(self, taken: int, room: float, now: float, repeat: bool) -> bool:
        """While first attempts are being refused, repeats get only half the room."""
        if taken < (room / 2 if repeat and now - self._first_refused_at < _ALERT else room):
            return True
        self.refused_at = now
        if not repeat:
            self._first_refused_at = now
        return False


class PoolQueue(Door):
    """Requests take numbered tickets, and a pool serves them in order: one that it drops leaves no trace."""

    def __init__(self) -> None:
        super().__init__()
        self._issued = self._served = 0
        self._issued_at = -math.inf
        self._starts: deque[float] = deque(maxlen=32)
        self._stands_since = self._first_ticket = self._longest = 0.0

    def has_room(self, now: float, repeat: bool) -> bool:
        waiting = self._issued - self._served
        if waiting <= 1:
            self._stands_since, self._first_ticket, self._longest = now, self._issued, 0
        self._longest = max(self._longest, waiting)
        # If the pool dropped all that waited, only a new ticket can show that it is free.
        if now - self._issued_at > _GRACE or not (
            now - self.refused_at < _ALERT or self._stands(now, waiting)
        ):
            return True
        return self.fits(waiting, self._room(now), now, repeat)

    def _room(self, now: float) -> float:
        starts = self._starts
        pace = len(starts) / max(now - starts[0], 1e-6) if starts else 0
        return max(pace * _TARGET, 2)

    def _stands(self, now: float, waiting: int) -> bool:
        if waiting < self._longest / 2:  # it has mostly drained, and is judged afresh
            self._stands_since, self._longest = now, waiting
        return (
            now - self._stands_since > _GRACE
            and waiting >= max(0.8 * self._longest, _EVIDENCE / 2)
            and self._issued - self._first_ticket >= _EVIDENCE
        )

    def join(self, now: float) -> int:
        self._issued += 1
        self._issued_at = now
        return self._issued

    def start(self, ticket: int, now: float) -> bool:
        """False for the oldest of a queue that built up before the overload was known."""
        self._served = max(self._served, ticket)
        if now - self.refused_at < _ALERT and self._issued - ticket > 2 * self._room(now):
            return False
        self._starts.append(now)
        return True


# After an arrival the loop is watched turn by turn, then in naps. The first turns are that request's own, and
# a later one that is this brief did nothing. Naps leave the CPU to the thread that feeds grpc.aio's loop.
_OWN_TURNS, _TURNS, _EMPTY_TURN, _NAP = 2, 8, 0.0002, 0.001
# The loop has caught up once it has idled this long and, with nothing held, for this share of the watch.
_IDLE, _IDLE_SHARE = 0.003, 0.1
# A first hold waits longer, since on a crowded machine the thread that feeds the loop may be slow to run.
_FIRST_IDLE = 0.02
# A loop that keeps up is watched only this often.
_WATCH_EVERY = 0.05
# A hold ends at the latest this long after its first turns, which may be those of the last handlers to go on.
_LONGEST_HOLD = 0.3
# Holding an arrival takes less than this. A loop that stays busy with fewer has other work, which no refusal
# would lighten, and it is left alone for a while.
_HOLD_COST, _LEAVE_ALONE = 0.002, 30.0
MOST_HELD = 4096


class LoopQueue:
    """A busy loop's queue is in its sockets, or in gRPC's core, where nothing can count it.

    So when the loop has not caught up for a while, arrivals are held instead of run. That costs next to
    nothing, and the whole queue comes in at once. What the loop can soon do goes on; the rest is refused.
    Belongs to one loop's thread. Its one callback or timer ends by itself when the loop catches up.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, clock: Callable[[], float]) -> None:
        self.loop = loop
        self._clock = clock
        self._context = contextvars.Context()  # so that no request's context is kept alive
        self._watching = False
        self._refused_at = self._began = self._arrived = self._held_since = self._resume_at = -math.inf
        self._admitted = self._quiet = 0  # requests since the watch began; steps since the last arrival
        self._idle = self._stepped = 0.0
        self._nap: asyncio.TimerHandle | None = None
        self._hold_turns = 0
        self._hold_until = math.inf
        self._pause = 0.0  # the longest gap between arrivals
        self._held: list[tuple[bool, asyncio.Future[bool]]] = []
        self._done = self._took = 0.0  # recent requests and the seconds they kept the loop busy

    def arrive(self, repeat: bool) -> asyncio.Future[bool] | None:
        """None lets the request go on. A future says later whether it may."""
        now = self._clock()
        if not self._watching:
            if now >= self._resume_at or now - self._refused_at < _ALERT:
                self._watch(now, 1)
            return None
        if self._nap is not None:
            self._nap.cancel()
            self._idle += now - self._stepped if now - self._stepped < 2 * _NAP else 0
            self._step_soon(now)
        self._quiet = 0
        self._pause, self._arrived = max(self._pause, now - self._arrived), now
        # A pause, such as the collector's, leaves a backlog that takes longer than itself to clear.
        stands = now - self._began > _GRACE + 3 * self._pause and self._admitted >= _EVIDENCE
        if not (self._held or stands or now - self._refused_at < _ALERT):
            self._admitted += 1
            return None
        verdict = self.loop.create_future()
        if len(self._held) >= MOST_HELD:
            verdict.set_result(False)
            return verdict
        if not self._held:
            self._held_since, self._hold_turns, self._hold_until, self._idle = now, 0, math.inf, 0
        self._held.append((repeat, verdict))
        return verdict

    def _watch(self, now: float, admitted: int) -> None:
        self._watching = True
        self._began = self._arrived = self._held_since = now
        self._resume_at = now + _WATCH_EVERY
        self._admitted = admitted
        self._quiet = 0
        self._pause = self._idle = 0.0
        self._step_soon(now)

    def _step_soon(self, now: float) -> None:
        self._stepped, self._nap = now, None
        self.loop.call_soon(self._step, context=self._context)

    def _step(self) -> None:
        now = self._clock()
        seconds, napped, self._nap = now - self._stepped, self._nap is not None, None
        self._quiet += 1
        if napped:  # a late one was spent on work, unless the next is late too: some timers are coarse
            self._idle += _NAP if seconds < 2 * _NAP or self._quiet > _TURNS + 2 else 0
        elif self._quiet > _OWN_TURNS and seconds < _EMPTY_TURN:
            self._idle += seconds
        if self._held:
            if self._hold_is_over(now):
                return
        elif self._idle >= _IDLE + _IDLE_SHARE * min(now - self._began, _GRACE):
            self._watching = False
            return
        if self._quiet < _TURNS:
            self._step_soon(now)
        else:
            self._stepped, self._nap = now, self.loop.call_later(_NAP, self._step, context=self._context)

    def _hold_is_over(self, now: float) -> bool:
        self._hold_turns += 1
        if self._hold_turns == _TURNS:
            self._hold_until = now + _LONGEST_HOLD
        if now > self._hold_until and len(self._held) * _HOLD_COST < now - self._held_since:
            self._let_go(len(self._held))
            self._watching, self._refused_at, self._resume_at = False, -math.inf, now + _LEAVE_ALONE
        elif now > self._hold_until or self._idle >= (
            _IDLE if now - self._refused_at < _ALERT else _FIRST_IDLE
        ):
            self._watch(now, self._let_go(self._room(now)))
        return not self._held

    def _room(self, now: float) -> int:
        seconds = max(now - self._began, 1e-6)
        kept = math.exp(-seconds / _GRACE)
        self._done, self._took = self._done * kept + self._admitted, self._took * kept + seconds
        pace, held = self._done / self._took, len(self._held)
        # Callers that wait for each answer can keep a loop busy for ever, with a queue that does no harm.
        harmless = max(pace * (2 * _TARGET + now - self._held_since), _EVIDENCE / 2)
        room = max(math.ceil(pace * _TARGET), 2)
        if held <= (room if now - self._refused_at < _ALERT else harmless):
            return held
        self._refused_at = now
        return room

    def _let_go(self, room: int) -> int:
        """First attempts go before repeats, and of those the newest, which have the most time left."""
        held, self._held = [entry for entry in self._held if not entry[1].done()], []
        ranked = sorted(held, key=lambda entry: not entry[0])[::-1]
        chosen = {verdict for _, verdict in ranked[:room]}
        for _, verdict in held:
            verdict.set_result(verdict in chosen)
        return len(chosen)
