"""Patterns, and the table that finds the most specific one for a call."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hedgerow._base.errors import ConfigError
from hedgerow._policy.a6 import A6Policy
from hedgerow._policy.settings import Policy

Policies = Policy | Mapping[str, Policy] | None
"""What a client takes as its policy: one, a mapping from pattern to policy, or None for the defaults."""

GRPC_PATTERN = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*/(\*|[A-Za-z_]\w*)", re.ASCII)
_AWS = re.compile(r"[a-z0-9-]+/(\*|\w+)", re.ASCII)
_HTTP = re.compile(
    r"(?P<method>[A-Z][A-Z-]*|\*) "
    r"((?P<host>(\*\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*|\[[0-9A-Fa-f:.]+])(:(?P<port>[0-9]+))?)?"
    r"(?P<path>(/(\*|[^/*\s?#{}<>]*))+)"
)
# A gRPC service's name has a capital letter, by a convention that is almost never broken.
_HOST_AS_SERVICE = re.compile(r"[a-z0-9.]+\.[a-z]+/.*")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}

ASYNC_FALLBACK = "Policy.fallback is async, but the call is not; give a plain function"


class Match(NamedTuple):
    pattern: str
    policy: Policy

    @property
    def catch_all(self) -> bool:
        """It names neither a method nor a path, though it may name a host."""
        return self.pattern == "*" or (self.pattern[:2] == "* " and self.pattern.partition("/")[2] == "*")


def check_pattern(pattern: object) -> None:
    if not isinstance(pattern, str) or not (
        pattern == "*" or any(form.fullmatch(pattern) for form in (GRPC_PATTERN, _HTTP, _AWS))
    ):
        raise ConfigError(
            f"malformed pattern {pattern!r:.200}; expected 'pkg.Service/Method', 'pkg.Service/*', "
            "'GET /items/*', '* api.example.com/*' (a '*' stands for a whole method or path segment) or '*'"
        )


def mistakes(match: Match) -> Iterator[str]:
    """Why a pattern, or its safety, can apply to no call."""
    pattern, policy = match
    if isinstance(policy, A6Policy):  # a service config has no HTTP patterns, and states no safety
        return
    if _HOST_AS_SERVICE.fullmatch(pattern):
        yield f'"{pattern}" names a gRPC service, and matches no HTTP request; for a host, say "* {pattern}"'
    if match.catch_all and policy.safety in ("read", "keyed"):
        yield f'safety "{policy.safety}" has no effect under "{pattern}"; name the service, method or path'


def _loosely(name: str) -> str:
    return "." + re.sub("[_-]", "", name.lower())


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def refuse_async_fallback(policy: Policy) -> None:
    if policy.fallback is not None and is_async(policy.fallback):
        raise ConfigError(ASYNC_FALLBACK)


class _HttpPattern:
    def __init__(self, match: Match) -> None:
        parts = _HTTP.fullmatch(match.pattern)
        assert parts is not None
        method, host, port, path = (parts[name] or "" for name in ("method", "host", "port", "path"))
        self.match = match
        # A last '*' matches the rest of the path; any other matches one method or segment.
        line = "[^/ ]+".join(map(re.escape, f"{method} {path}".removesuffix("*").split("*")))
        self.line = re.compile(line + (".*" if path.endswith("*") else ""), re.DOTALL)
        name = re.escape(host).replace(r"\*", ".+")
        self.host = re.compile(f"{name}:{port or '[0-9]+'}", re.IGNORECASE) if host else None
        literal = [segment != "*" for segment in path.split("/")]
        host_rank = len(host.replace("*", "")), bool(port)
        self.specificity = host_rank, sum(literal), literal[-1], literal, method != "*"


def _host_and_port(origin: str) -> str:
    scheme, _, netloc = origin.partition("://")
    return netloc if re.search(r":[0-9]+$", netloc) else netloc + _DEFAULT_PORTS.get(scheme, "")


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
        self.mistakes = [text for match in self.matches.values() for text in mistakes(match)]
        http = (_HttpPattern(match) for match in self.matches.values() if " " in match.pattern)
        self._http = sorted(http, key=lambda each: each.specificity, reverse=True)
        self.names_a_host = any(each.host for each in self._http)

    def for_grpc(self, method: str) -> Match:
        """`method` is 'pkg.Service/Method'. Any other name gets the default."""
        service = method.partition("/")[0]
        return self.matches.get(method) or self.matches.get(f"{service}/*") or self.default

    def near_misses(self, method: str) -> Iterator[str]:
        """About the patterns that would match `method`, but for its package or the case of their letters."""
        for right in (method, method.partition("/")[0] + "/*"):
            for pattern in () if right in self.matches else self.matches:
                if _loosely(right).endswith(_loosely(pattern)):
                    yield f'"{pattern}" does not match {method}; did you mean "{right}"?'

    def for_http(self, method: str, path: str, origin: str = "") -> Match:
        """`origin` is 'scheme://host', with a port unless it is the scheme's own."""
        host = _host_and_port(origin) if self.names_a_host else ""
        for each in self._http:
            if each.line.fullmatch(f"{method} {path}") and (each.host is None or each.host.fullmatch(host)):
                return each.match
        return self.default


class PolicySource:
    """Holds the table that is in force. A subclass may replace it at any time."""

    def __init__(self, table: PolicyTable) -> None:
        self.table = table
