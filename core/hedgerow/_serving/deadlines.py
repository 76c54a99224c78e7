"""One request's deadline. A caller's deadline stops reads. It never stops a write.

- A deadline arrives hard or soft, or as one of each. The server's own `timeout` is hard.
- `is_write` is a latch. Once it is set, the request's calls are only told of those deadlines, and they end a
  grace after the server's `timeout`. The handler then gives its own answer, and Hedgerow never cancels it.
- A request that is no write may still clean up: once its time is up, and if it has sent something that may
  have written, its calls other than known reads get what a write's do.
- Any other call ends at the sooner hard deadline.

The phases only go forward: arrived, running, and lapsed once the handler has returned or begun its response.
One that was cancelled or ran out of time is first abandoned, as it may have left threads and tasks behind.
"""

from typing import Literal

from hedgerow._base import clock
from hedgerow._base.clock import LONGEST, NEVER, kept_back
from hedgerow._policy.settings import Safety
from hedgerow._runtime.alarm import Alarm
from hedgerow._runtime.hop import NO_LIMIT, Effect, Hop, Limit, Source
from hedgerow._serving.server import DEFAULT_GRACE, Server

# Each server downstream answers a little before its deadline, so a call can time out this long before ours.
_EARLY = 0.2
# How often to ask again whether a handler may be cancelled. Other threads change the answer, so it is polled.
_DETACHED_POLL = 0.005
_POLL = 0.1


class RequestDeadline(Hop):
    """`Request.deadline`. An adapter tells it what the caller does, and asks when to answer or cancel."""

    phase: Literal["arrived", "running", "abandoned", "lapsed"] = "arrived"
    keyed = False
    cut_by_caller = False  # the caller's deadline has ended a call, or made `check()` raise
    _caller_stated = False
    _cleaning_up = False
    _hard = _soft = _own = NEVER  # the caller's two deadlines, and the end of the server's `timeout`
    _cutoff = _first_sent_at = _timed_out_at = _left_at = NEVER

    def __init__(
        self,
        server: Server,
        *,
        declared: Safety | None,
        configured: Safety | None,
        previous_attempts: int,
        now: float,
        stream: bool,
    ) -> None:
        super().__init__(previous_attempts, now)
        safety = configured or declared
        self.is_write = safety not in (None, "read") and not server.cancel_writes
        self.relays_streams = server.protocol == "http"
        self._server = server
        self._stream = stream
        self.declared_read = safety == "read" or server.cancel_writes
        self._cancel_at_deadline = configured == "read" or server.cancel_writes or server.cancel_on_disconnect
        if not stream:
            self.add("server", server.timeout or NEVER, now)

    # The limits

    def add(self, source: Source, seconds: float, now: float, *, soft: float = NEVER) -> None:
        """Add a hard deadline, a soft one or both, in seconds from `now`."""
        if self.phase in ("abandoned", "lapsed") or (self.keyed and source == "caller"):
            return
        if soft < NEVER:
            self._soft = now + soft - kept_back(soft)
        if seconds < NEVER:
            margin = kept_back(seconds)
            if source == "server":
                self._own = min(self._own, now + seconds - margin)
            else:
                self._hard = min(self._hard, now + seconds - margin)
            # Later than its calls end, so that the handler can still turn their errors into an answer.
            self._cutoff = min(self._cutoff, now + seconds - margin / 2)

    def shorten(self, seconds: float) -> None:
        """Add a limit of the server's own, of so many seconds from now."""
        self.add("server", seconds, clock.now())

    def caller_allows(self, seconds: float, now: float | None = None) -> None:
        """Add a hard deadline that the caller itself stated, of so many seconds from now."""
        if seconds < NEVER:
            self._caller_stated = True
            self.add("caller", seconds, clock.now() if now is None else now)

    @property
    def _ends(self) -> float:
        """The sooner hard limit."""
        return min(self._hard, self._own)

    def begin_keyed(self) -> None:
        """A keyed handler must reach its end, since its answer is stored: not even `check()` stops it."""
        self.keyed = self.is_write = True
        self._hard = self._soft = NEVER

    def limit(self) -> Limit:
        # With no grace there must still be a time in which abandoned threads can notice.
        if self.phase == "abandoned" and clock.now() >= self._ends + (self._server.grace or DEFAULT_GRACE):
            self.phase = "lapsed"
        if self.phase == "lapsed":
            return NO_LIMIT
        return Limit(self._ends, "server" if self._own < self._hard else "caller", self._soft)

    def limit_for(self, effect: Effect, started: float) -> Limit:
        limit = self.limit()
        # A task that an abandoned handler started may be a shared worker, so only its reads stay limited.
        if self.phase == "lapsed" or (self.phase == "abandoned" and effect != "read"):
            return NO_LIMIT
        may_write = effect == "write" or self._is_clean_up(effect, started)
        if self.is_write or (may_write and not self._server.cancel_writes):
            soft, source, _ = limit.sooner()
            return Limit(self._own + self._server.grace, "server", soft, source)
        return limit

    def _is_clean_up(self, effect: Effect, started: float) -> bool:
        time_is_up = started >= min(self._ends, self._timed_out_at)
        return time_is_up and effect != "read" and self._first_sent_at < started

    def is_too_late(self) -> bool:
        """Whether the handler should not start. A write is still in time during the grace."""
        return min(self._hard, self._own + (self._server.grace if self.is_write else 0.0)) <= clock.now()

    def expired(self) -> bool:
        """Whether a deadline that arrived hard, or the server's `timeout`, has passed."""
        return self._ends <= clock.now()

    def time_is_up(self) -> bool:
        return self._timed_out_at < NEVER or self.expired()

    # What the handler does

    def sent(self, effect: Effect) -> None:
        if effect != "read":
            super().sent(effect)
            now = clock.now()
            self._cleaning_up |= self._is_clean_up(effect, now)
            self._first_sent_at = min(self._first_sent_at, now)
            self.is_write |= effect == "write" and not self._server.cancel_writes

    def timed_out(self, source: Source) -> None:
        now = clock.now()
        if source in ("caller", "server") and self._ends - now < _EARLY:
            self._timed_out_at = min(self._timed_out_at, now)
            self._cleaning_up = True
            self.cut_by_caller |= source == "caller"

    def holds_a_request(self) -> bool:
        return self.phase == "running"

    def end(self, *, interrupted: bool) -> None:
        """The handler is over or has begun its response. If it was interrupted, its threads must stop too."""
        if self.phase in ("arrived", "running"):
            abandoned = interrupted and self._ends < NEVER
            self.phase = "abandoned" if abandoned else "lapsed"
            self.repeat_until = -NEVER

    # When the caller leaves

    @property
    def ends_when_caller_leaves(self) -> bool:
        """Only if the caller stated a timeout, or the server asks for it. A closed tab stops nothing."""
        asked = self._caller_stated or self._server.cancel_on_disconnect
        return asked and self.declared_read and not self.is_write

    @property
    def left_early(self) -> bool:
        """Whether the deadline ended because the caller left, and not by itself."""
        return self._left_at == self._hard < NEVER

    def caller_left(self) -> None:
        """Nobody waits for the handler's answer any more."""
        now = clock.now()
        self._left_at = min(self._left_at, now)
        if self.ends_when_caller_leaves and now < self._ends:
            self._hard = now

    # When to answer in the handler's place, and when to cancel it

    def cutoff(self) -> float:
        """The instant at which the caller is to be answered in the handler's place. Infinite if never."""
        return NEVER if self.is_write or self.phase in ("abandoned", "lapsed") else self._cutoff

    def until_cutoff(self) -> float:
        """The seconds until then."""
        return NEVER if (cutoff := self.cutoff()) == NEVER else min(cutoff - clock.now(), LONGEST)

    def alarm(self) -> Alarm:
        """A `with` block that is cancelled at the cutoff, and then raises `DeadlineExceeded`."""
        return Alarm(self.cutoff)

    def expect_clean_up(self) -> None:
        """Put off any cancellation of the handler for the grace."""
        self._cleaning_up = True

    def grace_delay(self) -> float:
        """0 if a framework's own cancellation may reach the handler, or else when to ask again."""
        if self.detached_blocks:
            return _DETACHED_POLL
        now = clock.now()
        # To Django, our own 504 looks like a client that has left.
        after_504 = self._server.protocol == "http" and self._left_at >= self._cutoff
        put_off = self.is_write or self._cleaning_up or (after_504 and not self._cancel_is_asked(now))
        # To a stream's handler, a cancelled upload looks like a whole one until it is cancelled too.
        if self._stream or self.phase != "running" or not put_off:
            return 0.0
        return min(max(self._left_at + self._server.grace - now, 0.0), _POLL)

    def cancel_delay(self) -> float:
        """The same for Hedgerow's cancellation of a handler that nobody waits for. Infinite means never."""
        if self.is_write or self.phase != "running":
            return NEVER
        if self._cancel_is_asked(now := clock.now()):
            return self.grace_delay()
        return self._own - now if self._server.limiter is None else _POLL

    def _cancel_is_asked(self, now: float) -> bool:
        limiter = self._server.limiter
        return self._cancel_at_deadline or now >= self._own or (limiter is not None and limiter.refusing(now))
