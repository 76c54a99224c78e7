"""How much time a handler and its calls get: the deadline, the grace, and what holds afterwards.

Two limits bound a handler: its caller's, and the server's own `timeout`. Three rules soften them.

1. After anything that may have written, a late call that is not a known read gets the grace. This lets
   clean-up run, and is the only rule that softens the server's own limit.
2. In a handler that is not a read, a known write is told the time left and waited for through the grace.
   A late one is told the grace.
3. In such a handler, once a known write was sent, every call gets the time left plus the grace.
"""

import enum

from hedgerow._base import clock
from hedgerow._base.clock import LONGEST, NEVER, kept_back
from hedgerow._policy.settings import Safety
from hedgerow._runtime.alarm import Alarm
from hedgerow._runtime.scope import UNLIMITED, Allowance, Effect, Hop, Source, current_scope
from hedgerow._serving.server import DEFAULT_GRACE, Server

# A callee reports the deadline a little early, so the clean-up that follows starts just before it. A call
# therefore counts as late in the last tenth of the handler's time, up to this many seconds.
_LATE_WINDOW = 0.1
# How often to look again at a handler that may not be stopped yet. Threads change that, so nothing wakes us.
_DETACHED_POLL = 0.005
_GRACE_POLL = 0.1

_STATEMENTS = ("statement", "first_statement")


class Phase(enum.Enum):
    ARRIVED = enum.auto()  # the handler has yet to run
    RUNNING = enum.auto()
    ABANDONED = enum.auto()  # it timed out or was cancelled, and may have left threads and tasks behind
    LAPSED = enum.auto()  # it has ended or begun its response, and limits nothing


class HandlerTime(Hop):
    """`deadline` is what the handler sees. `cutoff`, a little later, is when its caller is answered for it.

    The time between them lets the handler turn a call that ran out of time into an answer of its own.
    """

    __slots__ = (
        *("phase", "cutoff", "is_read", "lifted", "_server", "_stream", "_known_write", "_caller_stated"),
        *("_callers", "_own", "_late_from", "_grace_spent", "_left_at", "_cleaning_up"),
        *("_queried_at", "_maybe_wrote_at", "_wrote_at"),
    )

    def __init__(
        self, server: Server, safety: Safety | None, previous_attempts: int, now: float, *, stream: bool
    ) -> None:
        super().__init__(NEVER, previous_attempts, now)
        self.phase = Phase.ARRIVED
        self.is_read = safety == "read" or server.cancel_writes
        self.lifted = False
        self._server = server
        self._stream = stream
        self._known_write = safety is not None and not self.is_read
        self._caller_stated = False
        self._cleaning_up = False
        self._grace_spent = 0.0
        self.cutoff = self._callers = self._own = self._late_from = self._left_at = NEVER
        # When each first happened. Only what came before a call counts for it.
        self._queried_at = self._maybe_wrote_at = self._wrote_at = NEVER
        if not stream:
            self._limit("server", server.timeout, now)

    @property
    def may_have_written(self) -> bool:
        """Whether the handler has committed a transaction, or made a call that is not a known read."""
        return self._maybe_wrote_at < NEVER

    @property
    def stops_when_caller_leaves(self) -> bool:
        """Whether the adapter should watch for that, and then stop the handler."""
        return self.is_read and not self.lifted and (self._caller_stated or self._server.cancel_on_disconnect)

    @property
    def detached_here(self) -> bool:
        """Whether the code that asks is inside a `detached()` block, and so must not wait for it to close."""
        return current_scope.get().detached

    @property
    def left_early(self) -> bool:
        """Whether the deadline ended because the caller left, and not by itself."""
        return self._left_at == self.deadline < NEVER

    @property
    def source(self) -> Source:
        return "server" if self._own < self._callers else "caller"

    def _limit(self, source: Source, seconds: float, now: float) -> None:
        if seconds == NEVER or self.lifted or self.phase in (Phase.ABANDONED, Phase.LAPSED):
            return
        margin = kept_back(seconds)
        instant = now + seconds - margin
        if source == "server":
            self._own = min(self._own, instant)
        else:
            self._callers = min(self._callers, instant)
        if instant < self.deadline:
            self.deadline = instant
            self.cutoff = min(self.cutoff, instant + margin / 2)
            self._late_from = instant - min(seconds / 10, _LATE_WINDOW)

    def shorten(self, seconds: float) -> None:
        """Add a limit of the server's own.

        Args:
            seconds: From now.
        """
        self._limit("server", seconds, clock.now())

    def caller_allows(self, seconds: float) -> None:
        """Add a timeout that the caller stated outside its headers.

        Args:
            seconds: From now.
        """
        self._caller_stated = True
        self._limit("caller", seconds, clock.now())

    def caller_left(self) -> None:
        """Nobody waits for the answer any more. A thread cannot be cancelled, but its next call can fail."""
        now = clock.now()
        self._left_at = min(self._left_at, now)
        if self.stops_when_caller_leaves and self.phase is not Phase.LAPSED and now < self.deadline:
            self.deadline = self._callers = self._late_from = now

    def lift(self) -> None:
        """The handler must reach its end: only the server's own timeout limits its calls from now on."""
        self.lifted = True
        self.cutoff = self._callers = NEVER
        self.deadline = self._own
        self._late_from = self._own - min(self._server.timeout / 10, _LATE_WINDOW)

    def lapse(self) -> None:
        super().lapse()
        self.phase = Phase.LAPSED
        self.cutoff = NEVER

    def expired(self) -> bool:
        return self.deadline <= clock.now()

    def nearly_expired(self) -> bool:
        return self._late_from <= clock.now()

    def until_cutoff(self) -> float:
        """The seconds until the caller is to be answered in the handler's place. Infinite if never."""
        return NEVER if self.cutoff == NEVER else min(self.cutoff - clock.now(), LONGEST)

    def alarm(self) -> Alarm:
        """A `with` block that is cancelled at the cutoff, and then raises `DeadlineExceeded`."""
        return Alarm(lambda: self.cutoff)

    def _grace_end(self) -> float:
        grace = self._server.grace
        return min(self._callers + max(grace - self._grace_spent, 0.0), self._own + grace)

    def time_limit(self) -> float:
        # With no grace there must still be a time in which abandoned threads can notice.
        if self.phase is Phase.ABANDONED and clock.now() >= self.deadline + (
            self._server.grace or DEFAULT_GRACE
        ):
            self.lapse()
        return self.deadline

    def allowance(self, effect: Effect, started: float) -> Allowance:
        deadline = self.time_limit()
        if deadline == NEVER or (self.phase is Phase.ABANDONED and effect != "read"):
            return UNLIMITED
        late, source = started >= self._late_from, self.source
        grace_from = min(self._callers - self._grace_spent, self._own)
        end = self._grace_end()
        if late and self._may_be_clean_up(effect, started):
            return Allowance(end, end, source, grace_from)
        if not self.is_read:
            if self._own < end:
                end, source = self._own, "server"
            if self._wrote_at < started or (self._known_write and effect in _STATEMENTS):
                return Allowance(end, end, source, grace_from)
            if effect == "write":
                return Allowance(end if late else deadline, end, source, grace_from)
        return Allowance(deadline, deadline, self.source, grace_from)

    def _may_be_clean_up(self, effect: Effect, started: float) -> bool:
        if effect == "first_statement":
            return self._maybe_wrote_at < started
        return effect != "read" and min(self._maybe_wrote_at, self._queried_at) < started

    def sent(self, effect: Effect) -> None:
        if effect == "read":
            return
        super().sent(effect)
        now = clock.now()
        if effect in _STATEMENTS:
            self._queried_at = min(self._queried_at, now)
            return
        self._cleaning_up |= now >= self._late_from and self._may_be_clean_up(effect, now)
        self._maybe_wrote_at = min(self._maybe_wrote_at, now)
        if effect == "write":
            self._wrote_at = min(self._wrote_at, now)

    def deadline_raised(self) -> None:
        self._cleaning_up |= self.nearly_expired()

    def holds_a_request(self) -> bool:
        return self.phase is Phase.RUNNING

    def spare(self) -> None:
        """Do not stop the handler before the grace is over."""
        self._cleaning_up = True

    def stop_delay(self) -> float:
        """0 if the handler may be cancelled now. Otherwise, the seconds after which to ask again."""
        if self.detached_blocks:
            return _DETACHED_POLL
        # To a stream's handler, a cancelled upload looks like a whole one until it is cancelled too.
        if self._stream or self.phase is not Phase.RUNNING:
            return 0.0
        if self.latest is not None and self.latest.trouble == "deadline":
            self.deadline_raised()
        writing = (not self.is_read and self._wrote_at < NEVER) or (
            self._known_write and (self._caller_stated or self.may_have_written or self._queried_at < NEVER)
        )
        if not (writing or self._cleaning_up):
            return 0.0
        left = min(self._grace_end(), self._left_at + self._server.grace) - clock.now()
        return min(max(left, 0.0), _GRACE_POLL)
