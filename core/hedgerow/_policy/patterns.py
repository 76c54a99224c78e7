"""Patterns, and the table that finds the most specific one for a call."""

import inspect
import re
from collections.abc import Mapping
from typing import NamedTuple

from hedgerow._base.errors import ConfigError
from hedgerow._policy.settings import Policy

Policies = Policy | Mapping[str, Policy] | None

GRPC_PATTERN = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*/(\*|[A-Za-z_]\w*)", re.ASCII)
_HTTP = re.compile(r"([A-Z][A-Z-]*|\*) (/(\*|[^/*\s?#{}<>]*))+")

ASYNC_FALLBACK = "Policy.fallback is async, but the call is not; give a plain function"


class Match(NamedTuple):
    pattern: str
    policy: Policy

    @property
    def catch_all(self) -> bool:
        return self.pattern in ("*", "* /*")


def check_pattern(pattern: object) -> None:
    if not isinstance(pattern, str) or not (
        pattern == "*" or GRPC_PATTERN.fullmatch(pattern) or _HTTP.fullmatch(pattern)
    ):
        raise ConfigError(
            f"malformed pattern {pattern!r:.200}; expected 'pkg.Service/Method', 'pkg.Service/*', "
            "'GET /items/*' (a '*' stands for a whole method or path segment) or '*'"
        )


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def refuse_async_fallback(policy: Policy) -> None:
    if policy.fallback is not None and is_async(policy.fallback):
        raise ConfigError(ASYNC_FALLBACK)


def _compile(pattern: str) -> re.Pattern[str]:
    """A last '*' matches the rest of the path; any other matches one method or segment."""
    expression = "[^/ ]+".join(map(re.escape, pattern.removesuffix("*").split("*")))
    return re.compile(expression + (".*" if pattern.endswith("*") else ""), re.DOTALL)


def _specificity(pattern: str) -> tuple[object, ...]:
    method, path = pattern.split(" ")
    literal = [segment != "*" for segment in path.split("/")]
    return sum(literal), literal[-1], literal, method != "*"


class PolicyTable:
    """A copy of the policies that it was given. It never changes."""

    def __init__(self, policies: Policies) -> None:
        if policies is None or isinstance(policies, Policy):
            policies = {"*": policies or Policy()}
        if not isinstance(policies, Mapping):
            raise ConfigError(
                f"policy must be a Policy or a mapping from pattern to Policy, not {policies!r}"
            )
        for pattern, policy in policies.items():
            check_pattern(pattern)
            if not isinstance(policy, Policy):
                raise ConfigError(f"the value of pattern {pattern!r} must be a Policy, not {policy!r}")
        self.matches = {pattern: Match(pattern, policy) for pattern, policy in policies.items()}
        self.default = self.matches.get("*", Match("*", Policy()))
        ordered = sorted((p for p in policies if " " in p), key=_specificity, reverse=True)
        self.http_patterns = [(_compile(pattern), self.matches[pattern]) for pattern in ordered]

    def for_grpc(self, method: str) -> Match:
        """`method` is 'pkg.Service/Method'. Any other name gets the default."""
        service = method.partition("/")[0]
        return self.matches.get(method) or self.matches.get(f"{service}/*") or self.default

    def for_http(self, method: str, path: str) -> Match:
        for expression, match in self.http_patterns:
            if expression.fullmatch(f"{method} {path}"):
                return match
        return self.default


class PolicySource:
    """Holds the table that is in force. A subclass may replace it at any time."""

    def __init__(self, table: PolicyTable) -> None:
        self.table = table
