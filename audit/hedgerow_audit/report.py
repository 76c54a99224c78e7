"""The rules, and a report as text, JSON or SARIF. It quotes no source, which may hold a credential."""

import ast
import dataclasses
import json
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

RULES = {
    "no-timeout": "This call has no timeout, so a server that stops answering hangs it for ever",
    "endless-retry": "This retry has no limit on attempts or time, so a lasting failure becomes a hang",
    "retry-never-fires": "This retry never fires, since a generator fails after its decorator has returned",
    "nested-retries": "Several layers retry this call, so an outage multiplies the load and the wait",
    "broad-retry": "Any exception is retried, so bugs and final answers such as 401 are repeated too",
    "retried-write": "This write is retried with no key, so it happens twice when an answer is lost",
    "over-deadline": "This call can outlast the deadline, so the work is late or killed before it gives up",
    "ignores-retry-after": "Statuses are retried without reading Retry-After, so a rate limit is hit again",
    "silent-retry": "Retries are not logged, so a failing dependency looks like a slow one",
    "no-statement-timeout": "The session or its pool has no timeout, so a lock or a full pool hangs this",
}
# With the libraries that the code already uses, and with Hedgerow.
_FIXES = {
    "no-timeout": "pass a `timeout=`",
    "no-timeout hedgerow": "`hedgerow run -- COMMAND` limits each call of requests, httpx, aiohttp and gRPC",
    "endless-retry": "limit the attempts or the time, with tenacity's `stop=` or backoff's `max_tries=`",
    "endless-retry hedgerow": "`@hedgerow.protect` stops after 3 attempts, or at the deadline",
    "retry-never-fires": "move the decorator to a plain function that makes one call",
    "retry-never-fires hedgerow": "`hedgerow_http.intercept_client` retries each request",
    "nested-retries": "keep one layer; give a client `max_retries=0`, or botocore `total_max_attempts=1`",
    "nested-retries hedgerow": "use it for every layer, since its layers do not multiply",
    "broad-retry": "name only the errors that can pass; in tenacity, `retry=retry_if_exception_type(...)`",
    "broad-retry hedgerow": "`hedgerow_http.intercept_client` retries only what can succeed",
    "retried-write": "send an `Idempotency-Key` made outside the retry; in SQL, add `ON CONFLICT`",
    "retried-write hedgerow": "`Policy(safety='keyed')` adds the key, and other writes are not repeated",
    "over-deadline": "lower the timeout, the attempts or the waits",
    "over-deadline hedgerow": "`with hedgerow.deadline(seconds)` fits attempts and waits into the time",
    "ignores-retry-after": "read it in a `wait=` function, or set urllib3's `respect_retry_after_header`",
    "ignores-retry-after hedgerow": "`hedgerow_http.intercept_client` waits as it is told",
    "silent-retry": "log each retry, with tenacity's `before_sleep=` or backoff's `on_backoff=`",
    "silent-retry hedgerow": "retries are logged, and each attempt has a span",
    "no-statement-timeout": "pass `options='-c statement_timeout=...'`, or for the pool `pool_timeout=`",
    "no-statement-timeout hedgerow": "`hedgerow.sqlalchemy.intercept_engine` applies the deadline",
}
_CALL = """{path}:{line}: {method} {host} ({library})
    retried by: {by}; most attempts: {attempts}
    worst case: {arithmetic}
"""
WRITE, HINT = "retried-write", "ignores-retry-after"
_ALL_ERRORS = {"Exception", "BaseException"}
_STATUS_ERRORS = {"OSError", "RequestException", "URLError", "HTTPError", "HTTPStatusError", "ClientError"}
_STATUS_ERRORS |= {"ClientResponseError", *_ALL_ERRORS}
_UNSENT_ERRORS = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "ConnectionRefusedError"}
_LOCAL_ERRORS = {"KeyError", "IndexError", "LookupError", "TypeError", "AttributeError", "FileNotFoundError"}


class Layer(NamedTuple):
    """Something that retries a call. None is unknown."""

    library: str
    attempts: float | None
    faults: Collection[str] = ()  # the rules that it breaks, if they apply to the call
    excuses: Sequence[str] = ()  # the rules that it may satisfy for every layer
    waits: float | None = None  # in all
    stops_after: float = math.inf  # when no new attempt starts
    limit: float = math.inf  # when even a running attempt ends
    logs: bool = False  # whether it may log the errors that pass through it
    raises_statuses: bool = False  # whether it turns an HTTP status into an error


def faults_of(errors: object, silent: bool = False) -> set[str]:
    """Of a layer that retries these errors, given as classes or as source. With none, a function decides."""
    text = ast.unparse(errors) if isinstance(errors, ast.AST) else repr(errors or "")
    names = set(re.findall(r"\b[A-Z]\w*\b(?!\.)", text))
    found = {"broad-retry": names & _ALL_ERRORS, HINT: names & _STATUS_ERRORS, "silent-retry": silent}
    found[WRITE] = not names or names - _UNSENT_ERRORS - _LOCAL_ERRORS
    return {rule for rule, broken in found.items() if broken}


class Finding(NamedTuple):
    path: str
    line: int
    rule: str
    detail: str  # the library, or the arithmetic
    last_line: int  # a comment on any line up to this one can silence it

    def message(self, separator: str = " ") -> str:
        fault, fix = f"{RULES[self.rule]} [{self.detail}].", f"Fix: {_FIXES[self.rule]}."
        return separator.join((fault, fix, f"With Hedgerow: {_FIXES[f'{self.rule} hedgerow']}."))


@dataclasses.dataclass
class Report:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)  # what could not be audited
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # of what was looked at


def most_attempts(*layers: Layer) -> int | str:
    if math.inf in (attempts := [layer.attempts for layer in layers]):
        return "unlimited"
    return "unknown" if None in attempts else int(math.prod(filter(None, attempts)))


def multiplication(layers: Sequence[Layer]) -> str:
    factors = " x ".join(f"{most_attempts(layer)} ({layer.library})" for layer in layers)
    return f"{factors} = {most_attempts(*layers)} attempts"


def as_text(report: Report) -> str:
    parts = [_CALL.format(**one, by=", ".join(one["layers"]) or "nothing seen") for one in report.calls]
    parts += [f"{one.path}:{one.line}: {one.rule} " + one.message("\n    ") + "\n" for one in report.findings]
    parts += [f"error: {error}" for error in report.errors]
    found = f"Found {len(report.findings)} fault{'s' * (len(report.findings) != 1)}."
    passed = any(report.counts.values()) and not report.findings and not report.errors
    counts = "; ".join(f"{name}: {count}" for name, count in report.counts.items())
    return "\n".join([*parts, f"{counts}. {'All checks passed!' if passed else found}"])


def as_json(report: Report) -> str:
    findings = [
        {"rule": finding.rule, "path": finding.path, "line": finding.line, "message": finding.message()}
        for finding in report.findings
    ]
    return json.dumps({"findings": findings, "calls": report.calls, "errors": report.errors}, indent=2)


def as_sarif(report: Report) -> str:
    results = []
    for finding in report.findings:
        path, message = Path(finding.path), {"text": finding.message()}
        uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
        place = {"artifactLocation": {"uri": uri}, "region": {"startLine": finding.line}}
        results += [{"ruleId": finding.rule, "message": message, "locations": [{"physicalLocation": place}]}]
    rules = [{"id": rule, "shortDescription": {"text": f"{text}."}} for rule, text in RULES.items()]
    errors = [{"level": "error", "message": {"text": error}} for error in report.errors]
    invocation = {"executionSuccessful": not errors, "toolExecutionNotifications": errors}
    tool = {"driver": {"name": "hedgerow audit", "rules": rules}}
    run = {"tool": tool, "invocations": [invocation], "results": results}
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2)


FORMATS = {"text": as_text, "json": as_json, "sarif": as_sarif}
