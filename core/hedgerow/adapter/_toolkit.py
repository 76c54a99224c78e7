"""What Hedgerow's own adapters use beside `hedgerow.adapter`. Any release may change it."""

from collections.abc import Callable

from hedgerow._base import clock, repairs, wire
from hedgerow._base.clock import LONGEST
from hedgerow._base.errors import needs_extra
from hedgerow._base.outcome import mark, marked
from hedgerow._base.patching import Mixin, mix_in, mixed, wrap
from hedgerow._base.shared import notice_fork
from hedgerow._base.validation import check_count, check_keywords
from hedgerow._calling.client import ClientOptions
from hedgerow._calling.sender import DEFAULT_TIMEOUT
from hedgerow._calling.thread_driver import send_in_thread
from hedgerow._runtime import timers
from hedgerow._runtime.alarm import within
from hedgerow._runtime.steps import finish
from hedgerow._runtime.timers import Timer, from_finalizer
from hedgerow._runtime.workers import in_thread
from hedgerow._serving.idempotency.answers import Answer, Problem
from hedgerow._serving.idempotency.identity import Identity
from hedgerow._serving.idempotency.keyed import KeyedRequest, idempotency_keys
from hedgerow._serving.idempotency.service import IdempotencyOptions, KeyedService
from hedgerow._serving.release import releasing
from hedgerow._targets.discovery import Dns


def now() -> float:
    """Seconds on the clock that deadlines use, which `hedgerow.testing` can move."""
    return clock.now()


def call_later(seconds: float, callback: Callable[[], object]) -> Timer:
    """Run `callback`, which must not block, on the one timer thread. The result has a `cancel()`."""
    notice_fork()
    return timers.call_later(min(seconds, clock.LONGEST), callback)
