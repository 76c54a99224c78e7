"""How vendors' servers say wait, stop and retry, and how their SDKs are kept from retrying on top of us."""

import contextvars
import re
import time
from collections.abc import Mapping

from hedgerow.adapter import Outcome, now
from hedgerow.adapter._toolkit import wire
from hedgerow_http._client.origins import Endpoint

# Sent by the SDKs that Stainless generates, such as openai and anthropic.
_RETRY_COUNT = "x-stainless-retry-count"
# A header by which an SDK's request is known, and the one that tells that SDK whether to retry.
_SHOULD_RETRY = {_RETRY_COUNT: wire.SHOULD_RETRY, "x-stripe-client-user-agent": "stripe-should-retry"}
# Azure's and AWS's.
_MILLISECOND_WAITS = ("x-ms-retry-after-ms", "x-amz-retry-after")
_QUOTA_PREFIXES = ("x-ratelimit-", "x-rate-limit-", "ratelimit-")
# OpenAI's error code for an account that must be paid for. It comes with 429, but no wait can help.
_OUT_OF_CREDIT = b'"insufficient_quota"'

_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]{1,9})?")
# The `RateLimit` header has two forms: `"minute";r=0;t=6, ...`, and in earlier drafts `remaining=0, reset=6`.
_QUOTA_PARAMETER = re.compile(r"\b(r|t|remaining|reset)=([0-9]{1,10})\b")
# A reset from here on is a Unix time, and from a thousand times this it is one in milliseconds.
_UNIX_TIME = 1e9
# Those SDKs wait up to 8 s after an error.
_LONGEST_SDK_BACKOFF = 10.0

_out_of_time: contextvars.ContextVar[tuple[Endpoint, float] | None] = contextvars.ContextVar(
    "hedgerow.sdk_out_of_time", default=None
)


def _number(headers: Mapping[str, str], name: str) -> float | None:
    return float(value) if _NUMBER.fullmatch(value := headers.get(name, "").strip()) else None


def _seconds_until(reset: float, headers: Mapping[str, str]) -> float:
    if reset < _UNIX_TIME:
        return reset
    if reset >= 1000 * _UNIX_TIME:
        reset /= 1000
    elif reset.is_integer():  # the quota may return at any point in that second
        reset += 1
    return reset - (wire.read_date(headers.get("date", ""), time.time()) or time.time())


def _until_quota_returns(status: int, headers: Mapping[str, str]) -> float | None:
    """Every answer may tell of its quota, so only one that is used up explains a 403 or 429."""
    field = headers.get("ratelimit", "")
    quotas = [dict(_QUOTA_PARAMETER.findall(item)) for item in field.split(",")]
    resets = [float(quota["t"]) for quota in quotas if quota.get("r") == "0" and "t" in quota]
    if (quota := dict(_QUOTA_PARAMETER.findall(field))).get("remaining") == "0" and "reset" in quota:
        resets.append(float(quota["reset"]))
    for prefix in _QUOTA_PREFIXES:
        reset, remaining = _number(headers, f"{prefix}reset"), _number(headers, f"{prefix}remaining")
        if reset is not None and (remaining == 0 or (remaining is None and status == 429)):
            resets.append(reset)
    wait = max((_seconds_until(reset, headers) for reset in resets), default=0)
    return wait if wait > 0 else None


def _wait(status: int, headers: Mapping[str, str]) -> float | None:
    wait = wire.read_retry_after(headers)
    for name in _MILLISECOND_WAITS:
        if wait is None and (milliseconds := _number(headers, name)) is not None:
            wait = milliseconds / 1000
    if wait is None and status in (403, 429):
        wait = _until_quota_returns(status, headers)
    return None if wait is None else min(wait, wire.LONGEST_HINT)


def failed_outcome(endpoint: Endpoint, status: int, headers: Mapping[str, str], body: bytes = b"") -> Outcome:
    """`body` is as much of the response's body as has been read ahead."""
    wait = _wait(status, headers)
    out_of_credit = status == 429 and wait is None and _OUT_OF_CREDIT in body
    return Outcome(
        "status",
        status,
        wait,
        stop=out_of_credit or any(wire.says(headers, name, "false") for name in _SHOULD_RETRY.values()),
        retry=any(wire.says(headers, name, "true") for name in _SHOULD_RETRY.values()),
        replayed=wire.says(headers, wire.REPLAYED, "true"),
        unprocessed=wire.proves_unprocessed(headers, endpoint.method, endpoint.decoded().path),
    )


def stop_headers(request_headers: Mapping[str, str]) -> dict[str, str]:
    """What a response needs so that the SDK which sent the request, if any, does not retry it."""
    return {name: "false" for sign, name in _SHOULD_RETRY.items() if sign in request_headers}


def sdk_attempts(request_headers: Mapping[str, str], endpoint: Endpoint) -> tuple[int, float | None]:
    """How often the SDK has tried already, and a timeout of 0 if it retries a call whose deadline passed."""
    if _RETRY_COUNT not in request_headers:
        return 0, None
    count = int(min(_number(request_headers, _RETRY_COUNT) or 0, 1_000_000))
    late = _out_of_time.get()
    if count and late is not None and late[0] == endpoint and now() < late[1]:
        return count, 0.0
    _out_of_time.set(None)
    return count, None


def ran_out_of_time(request_headers: Mapping[str, str], endpoint: Endpoint) -> None:
    """An error has no headers to stop an SDK with. So note it for the retry, which comes in this context."""
    if _RETRY_COUNT in request_headers:
        _out_of_time.set((endpoint, now() + _LONGEST_SDK_BACKOFF))
