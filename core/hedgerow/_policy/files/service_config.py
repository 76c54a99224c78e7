"""The gRPC service config, validated as gRFCs A6 and A21 say: one invalid field voids it all."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hedgerow._base.errors import ConfigError
from hedgerow._base.outcome import GRPC_CODES
from hedgerow._policy.a6 import A6Policy, A6Retry, Throttle
from hedgerow._policy.files.messages import expected, suggestion
from hedgerow._policy.patterns import GRPC_PATTERN
from hedgerow._policy.settings import Hedge, Policy

MOST_ATTEMPTS = 5

_LONGEST_DURATION = 315_576_000_000
_DURATION = re.compile(r"([0-9]+(\.[0-9]{1,9})?|\.[0-9]{1,9})s")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")

# Valid, but the channel's to apply.
_CHANNEL_FIELDS = ("loadBalancingPolicy", "loadBalancingConfig", "healthCheckConfig", "connectionScaling")
_MESSAGE_LIMITS = ("maxRequestMessageBytes", "maxResponseMessageBytes")


class _Object:
    """A JSON object that knows its place in the file. A null member is a missing one."""

    def __init__(self, members: object, place: str, ignored: list[str], *known: str) -> None:
        if not isinstance(members, dict):
            raise expected(place or "a service config", "an object", members)
        self.place = place
        self.get = members.get
        self._ignored = ignored
        if strange := [name for name in members if name not in known]:
            ignored.append(f"the unknown field {self.key(strange[0])!r}; {suggestion(strange[0], known)}")

    def key(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name

    def child(self, name: str, *known: str) -> "_Object | None":
        members = self.get(name)
        return None if members is None else _Object(members, self.key(name), self._ignored, *known)

    def children(self, name: str, *known: str) -> Iterator["_Object"]:
        for index, members in enumerate(self.optional(name, list, "an array") or ()):
            yield _Object(members, f"{self.key(name)}[{index}]", self._ignored, *known)

    def optional(self, name: str, kind: type, what: str) -> Any:
        value = self.get(name)
        if value is not None and not isinstance(value, kind):
            raise expected(self.key(name), what, value)
        return value

    def number(self, name: str, what: str, valid: Callable[[float], bool]) -> float:
        value = self.get(name)
        # Protobuf's JSON allows a number in quotes.
        number: Any = float(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value
        if type(number) not in (int, float) or not (abs(number) < 1e300 and valid(number)):
            raise expected(self.key(name), what, value)
        return float(number)

    def seconds(self, name: str, *, required: bool = False) -> float:
        """A required duration must be above zero, and any other is zero when missing."""
        value = self.get(name)
        if value is None and not required:
            return 0.0
        seconds = float(value[:-1]) if isinstance(value, str) and _DURATION.fullmatch(value) else math.inf
        if seconds > _LONGEST_DURATION or (required and not seconds):
            what = f'a string of seconds{" above 0" if required else ""} that ends in "s", such as "0.25s"'
            raise expected(self.key(name), what, value)
        return seconds

    def attempts(self) -> int:
        attempts = self.number("maxAttempts", "a whole number of at least 2", lambda n: n >= 2 and n % 1 == 0)
        return min(int(attempts), MOST_ATTEMPTS)

    def codes(self, name: str, *, required: bool = False) -> frozenset[str]:
        values = self.optional(name, list, "an array of status codes")
        if required and not values:
            raise expected(self.key(name), "an array of one or more status codes", values)
        codes = {_code(value, f"{self.key(name)}[{index}]") for index, value in enumerate(values or ())}
        return frozenset(codes - {"OK"})


def _code(value: object, key: str) -> str:
    if type(value) is int and 0 <= value < len(GRPC_CODES):
        return GRPC_CODES[value]
    if isinstance(value, str) and value.upper() in GRPC_CODES:
        return value.upper()
    raise expected(key, 'a gRPC status code by name or number, such as "UNAVAILABLE" or 14', value)


def policies(document: object, file: Path) -> dict[str, Policy]:
    ignored: list[str] = []
    config = _Object(document, "", ignored, "methodConfig", "retryThrottling", *_CHANNEL_FIELDS)
    throttle = _throttle(config)
    loaded: dict[str, Policy] = {}
    fields = ("name", "timeout", "waitForReady", "retryPolicy", "hedgingPolicy", *_MESSAGE_LIMITS)
    for entry in config.children("methodConfig", *fields):
        policy = A6Policy(
            timeout=entry.seconds("timeout") or None,  # grpcio too takes "0s" as none
            wait_for_ready=entry.optional("waitForReady", bool, "true or false"),
            throttle=throttle,
            **_repeats(entry),
        )
        for name in entry.children("name", "service", "method"):
            if (pattern := _pattern(name)) is None:
                advice = "give a service such as 'pkg.Service', and a method such as 'Get' or none for all"
                ignored.append(f"{name.place}, which can match no method; {advice}")
            elif pattern in loaded:
                raise ConfigError(f"{name.place} names {pattern!r} again; a name may be used only once")
            else:
                loaded[pattern] = policy
    loaded.setdefault("*", A6Policy(retry=None, throttle=throttle))
    # A21 forbids an error here, but a misspelt policy must not vanish without a word.
    for remark in ignored[:10]:
        logging.getLogger("hedgerow").warning("%s: ignored %s", file, remark)
    return loaded


def _throttle(config: _Object) -> Throttle | None:
    throttling = config.child("retryThrottling", "maxTokens", "tokenRatio")
    if throttling is None:
        return None
    tokens = throttling.number("maxTokens", "a number from 0.001 to 1000", lambda n: 0.001 <= n <= 1000)
    ratio = throttling.number("tokenRatio", "a number of at least 0.001", lambda n: n >= 0.001)
    return Throttle(max_tokens=_three_decimals(tokens), token_ratio=_three_decimals(ratio))


def _three_decimals(number: float) -> float:
    return math.floor(round(number * 1000, 6)) / 1000


def _repeats(entry: _Object) -> dict[str, Any]:
    backoff = ("initialBackoff", "maxBackoff", "backoffMultiplier")
    retrying = entry.child("retryPolicy", "maxAttempts", *backoff, "retryableStatusCodes")
    hedging = entry.child("hedgingPolicy", "maxAttempts", "hedgingDelay", "nonFatalStatusCodes")
    if retrying and hedging:
        raise ConfigError(f"{entry.place} has both retryPolicy and hedgingPolicy; expected at most one")
    if retrying:
        retry = A6Retry(
            attempts=retrying.attempts(),
            initial_backoff=retrying.seconds("initialBackoff", required=True),
            max_backoff=retrying.seconds("maxBackoff", required=True),
            multiplier=retrying.number("backoffMultiplier", "a number above 0", lambda n: n > 0),
            jitter="grpc",
            max_wait=2.0 * _LONGEST_DURATION,  # A6 has no such limit
            on=retrying.codes("retryableStatusCodes", required=True),
        )
        return {"retry": retry, "safety": "idempotent"}
    if hedging:
        hedge = Hedge(attempts=hedging.attempts(), delay=hedging.seconds("hedgingDelay"))
        non_fatal = hedging.codes("nonFatalStatusCodes")
        return {"retry": None, "hedge": hedge, "non_fatal": non_fatal, "safety": "read"}
    return {"retry": None}


def _pattern(name: _Object) -> str | None:
    """None for a name that no method can have, which gRPC accepts too."""
    service, method = (name.optional(part, str, "a string") for part in ("service", "method"))
    if not service:
        if method:
            raise ConfigError(f"{name.place} has a method but no service")
        return "*"
    # gRPC matches a '*' with nothing. As a wildcard it would declare every write of the service safe.
    pattern = f"{service}/{method or '*'}"
    return pattern if method != "*" and GRPC_PATTERN.fullmatch(pattern) else None
