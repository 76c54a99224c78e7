"""The headers that Hedgerow sends and reads. No value from a peer can raise an error here.

`Headers` have lower-case names, and repeated values joined by commas.
"""

import calendar
import email.utils
import hashlib
import math
import re
import time
from collections.abc import Iterable, Mapping

Headers = Mapping[str, str]

TIMEOUT = "x-request-timeout-ms"
SOFT_TIMEOUT = "x-request-soft-timeout-ms"
ENVOY_TIMEOUT = "x-envoy-expected-rq-timeout-ms"  # hard, but it starts only when the request's body ends
PREVIOUS_ATTEMPTS = "x-previous-attempts"
REPEATABLE = "x-request-repeatable"
UNPROCESSED = "x-request-unprocessed"
REFUSED = "x-request-refused"
PUSHBACK = "grpc-retry-pushback-ms"
RETRY_AFTER = "retry-after"
RETRY_AFTER_MS = "retry-after-ms"
SHOULD_RETRY = "x-should-retry"
IDEMPOTENCY_KEY = "idempotency-key"
REPLAYED = "idempotent-replayed"

# These describe one attempt. A handler that forwards its own request's headers must not forward them.
OF_ONE_ATTEMPT = frozenset({TIMEOUT, SOFT_TIMEOUT, PREVIOUS_ATTEMPTS, REPEATABLE})

_GRPC_TIMEOUT = "grpc-timeout"
_GRPC_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
# Each header that counts attempts, and its value on a first attempt.
_ATTEMPT_COUNTS = {PREVIOUS_ATTEMPTS: 0, "grpc-previous-rpc-attempts": 0, "x-envoy-attempt-count": 1}

_WHOLE = re.compile(r"[0-9]{1,10}")
_DECIMAL = re.compile(r"[0-9]+(\.[0-9]+)?")
_GRPC_DURATION = re.compile(r"[0-9]{1,8}[HMSmun]")
_TWO_DIGIT_YEAR = re.compile(r"-[A-Za-z]{3}-[0-9]{2} ")
_INT32_MAX = 2**31 - 1
LONGEST_HINT = float(_INT32_MAX)
# Further values of one name are ignored, so that reading takes linear time. The application gets them all.
MOST_REPEATS = 64

# `Date` has whole seconds and servers cache it, so a smaller difference is no sign of a wrong clock.
_CLOCK_SKEW = 3.0


def read_headers(pairs: Iterable[tuple[str | bytes, object]]) -> dict[str, str]:
    """Turn a request's headers or metadata into what `Request` takes: lower-case names, and joined values.

    Args:
        pairs: Each name with one value. Bytes are read as Latin-1. A name keeps its first 64 values.
    """
    headers: dict[str, str] = {}
    repeated: dict[str, list[str]] = {}
    for raw_name, raw_value in pairs:
        name = (raw_name if isinstance(raw_name, str) else raw_name.decode("latin-1")).lower()
        value = raw_value.decode("latin-1") if isinstance(raw_value, (bytes, bytearray)) else str(raw_value)
        if name not in headers:
            headers[name] = value
        elif len(values := repeated.setdefault(name, [headers[name]])) < MOST_REPEATS:
            values.append(value)
    for name, values in repeated.items():
        headers[name] = ",".join(values)
    return headers


def _valid(value: str, form: re.Pattern[str]) -> list[str]:
    return [part for part in map(str.strip, value.split(",")) if form.fullmatch(part)]


def read_milliseconds(headers: Headers, name: str) -> float:
    """The smallest time left, in seconds, among the values of one header. Infinity if none is usable."""
    if name not in headers:
        return math.inf
    least = min(map(float, _valid(headers[name], _DECIMAL)), default=math.inf)
    return least / 1000 if least < 1e10 else math.inf


def read_timeout(headers: Headers) -> float:
    """The smallest hard timeout that the caller itself states, or infinity."""
    seconds = min(read_milliseconds(headers, TIMEOUT), read_milliseconds(headers, "connect-timeout-ms"))
    if _GRPC_TIMEOUT in headers:
        for part in _valid(headers[_GRPC_TIMEOUT], _GRPC_DURATION):
            seconds = min(seconds, int(part[:-1]) * _GRPC_UNITS[part[-1]])
    return seconds


def read_previous_attempts(headers: Headers) -> int:
    count = 0
    for name, first in _ATTEMPT_COUNTS.items():
        if name in headers:
            for part in _valid(headers[name], _WHOLE):
                count = max(count, min(int(part) - first, 1_000_000))
    return count


def says(headers: Headers, name: str, word: str) -> bool:
    return name in headers and word in map(str.strip, headers[name].lower().split(","))


def request_digest(method: str, path: str) -> str:
    """Names the request that a refusal is about. `path` is decoded, and has no query. gRPC uses POST."""
    return hashlib.sha256(f"{method} {path}".encode(errors="replace")).hexdigest()[:16]


def proves_unprocessed(headers: Headers, method: str, path: str) -> bool:
    """A refusal that names another request was relayed by a handler, which has run."""
    return says(headers, UNPROCESSED, "true") and (
        REFUSED not in headers or headers[REFUSED].strip() == request_digest(method, path)
    )


def read_pushback(value: str) -> float | None:
    """The wait in a `grpc-retry-pushback-ms` value. None means stop: it is negative or unparseable."""
    return int(value) / 1000 if _WHOLE.fullmatch(value) and int(value) <= _INT32_MAX else None


def read_retry_after(headers: Headers) -> float | None:
    for name, unit in ((RETRY_AFTER_MS, 0.001), (RETRY_AFTER, 1.0)):
        value = headers.get(name, "")
        if (parts := _valid(value, _DECIMAL)) and len(parts) == value.count(",") + 1:
            return min(max(map(float, parts)) * unit, LONGEST_HINT)
    now = time.time()
    until = read_date(headers.get(RETRY_AFTER, ""), now)
    if until is None:
        return None
    sent = read_date(headers.get("date", ""), now)
    if sent is not None and abs(sent - now) > _CLOCK_SKEW:
        now = sent
    return min(until - now, LONGEST_HINT) if until > now else None


def read_date(value: str, now: float) -> float | None:
    try:
        fields = email.utils.parsedate_tz(value)
        if fields is None:
            return None
        year = fields[0]
        if _TWO_DIGIT_YEAR.search(value):
            latest = time.gmtime(now).tm_year + 50
            year = latest - (latest - year) % 100
        return float(calendar.timegm((year, *fields[1:6])) - (fields[9] or 0))
    except (ValueError, OverflowError, IndexError):
        return None


def advice(protocol: str, wait: float | None, stop: bool) -> list[tuple[str, str]]:
    """The headers, or on gRPC the trailers, that tell a caller to stop or else to wait."""
    if stop:
        return [(PUSHBACK, "-1") if protocol == "grpc" else (SHOULD_RETRY, "false")]
    if wait is None:
        return []
    milliseconds = math.ceil(round(wait * 1000, 6))
    if protocol == "grpc":
        return [(PUSHBACK, str(min(milliseconds, _INT32_MAX)))]
    return [(RETRY_AFTER, str(math.ceil(wait))), (RETRY_AFTER_MS, str(milliseconds))]
