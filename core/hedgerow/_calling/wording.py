"""Settings in words, for `hedgerow check` and `explain`."""

from collections.abc import Iterable

from hedgerow._calling.check import duration
from hedgerow._policy.a6 import A6Policy, A6Retry
from hedgerow._policy.settings import Policy, RateLimit, Retry
from hedgerow._targets.budget import ADAPTIVE_RATIO


def _listed(statuses: Iterable[object]) -> str:
    return ", ".join(sorted(map(str, statuses))) or "no status"


def rate_limit(settings: RateLimit) -> str:
    pace = "first attempts wait in line too" if settings.rate is None else f"{settings.rate:g} calls a second"
    return f"{pace}, for each {settings.by or 'credential'}"


def attempt_timeout(policy: Policy) -> str:
    if policy.attempt_timeout == "auto":
        return "3 x the learned p99, and none on the last attempt"
    return duration(policy.attempt_timeout) if policy.attempt_timeout else "none"


def retry(retry: Retry) -> str:
    statuses = "the default statuses" if retry.on is None else _listed(retry.on)
    text = (
        f"{retry.attempts or 'unlimited'} attempts on {statuses}; "
        f"backoff {duration(retry.initial_backoff)} x {retry.multiplier:g} "
        f"up to {duration(retry.max_backoff)}, {retry.jitter} jitter"
    )
    if retry.max_wait is None or isinstance(retry, A6Retry):
        return text
    return f"{text}; no wait over {duration(retry.max_wait)}"


def hedge(policy: Policy, *, hedged: bool) -> str:
    hedge = policy.hedge
    if hedge is None or not hedged:
        return "off" if hedge is None else "off, since only reads are hedged"
    delay = f"the learned p{hedge.percentile:g}" if hedge.delay is None else duration(hedge.delay)
    text = f"{hedge.attempts} attempts, {delay} apart"
    if isinstance(policy, A6Policy) and policy.non_fatal:
        text += f"; at once on {_listed(policy.non_fatal)}"
    return text


def budget(policy: Policy) -> str:
    if isinstance(policy, A6Policy) and (throttle := policy.throttle):
        return f"throttle of {throttle.max_tokens:g} tokens, {throttle.token_ratio:g} for a success"
    if budget := policy.budget:
        text = f"{ADAPTIVE_RATIO if budget.ratio is None else budget.ratio:g} x successes + {budget.reserve}"
        refunds = "; adaptive" * (budget.ratio is None)
        return f"{text} in {duration(budget.window)}{refunds}"
    return "off"


def breaker(policy: Policy) -> str:
    if not (breaker := policy.breaker):
        return "off"
    return (
        f"opens for {duration(breaker.cooldown)} after {breaker.consecutive} failures in a row, or "
        f"{breaker.failure_ratio * 100:g}% of {breaker.min_calls} or more calls in {duration(breaker.window)}"
    )
