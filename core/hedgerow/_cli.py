"""The `hedgerow` command."""

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from hedgerow._base.errors import ConfigError
from hedgerow._calling import wording
from hedgerow._calling.check import Verdict, check_chain, duration
from hedgerow._calling.route import resolve_safety
from hedgerow._launch import environment, replace_process
from hedgerow._policy.a6 import A6Policy
from hedgerow._policy.files import load
from hedgerow._policy.patterns import Match
from hedgerow._policy.settings import Policy

_DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
# Under opentelemetry-instrument, each of these would add a second CLIENT span.
_STOCK_CLIENTS = "requests,httpx,httpx2,aiohttp-client,grpc_client,grpc_aio_client"


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "audit":  # it parses its own arguments, since `--` has a meaning there
        from hedgerow_audit import command

        return command.main(argv[1:])
    parser = argparse.ArgumentParser(prog="hedgerow")
    commands = parser.add_subparsers(dest="subcommand", required=True)
    # Each adds its parser, whose default for `handle` takes the options and gives the exit status.
    _add_check(commands)
    _add_run(commands)
    commands.add_parser("audit", help="find missing timeouts, multiplied retries and duplicated writes")
    options = parser.parse_args(argv)
    return int(options.handle(options))


def _load(name: str) -> dict[str, Policy] | None:
    """None if the file cannot be used, after saying why."""
    try:
        return load(name)
    except ConfigError as error:
        print(f"hedgerow: {error}", file=sys.stderr)
    except OSError as error:
        print(f"hedgerow: {name}: {error.strerror}", file=sys.stderr)
    return None


def _add_run(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a command, with hedgerow.instrument() in force in each of its Python processes",
        epilog="Exits as the command does, or with 2 if the policy cannot be loaded.",
    )
    run.add_argument("--policy", metavar="FILE", help="a file to load and watch (default: $HEDGEROW_POLICY)")
    run.add_argument("command", nargs="+", metavar="COMMAND", help="with its arguments, after --")
    run.set_defaults(handle=_run)


def _run(options: argparse.Namespace) -> int:
    variables = {_DISABLED: ",".join(filter(None, (os.environ.get(_DISABLED), _STOCK_CLIENTS)))}
    if options.policy is not None or os.environ.get("HEDGEROW_POLICY"):
        if _load(path := options.policy or os.environ.get("HEDGEROW_POLICY", "")) is None:
            return 2
        variables["HEDGEROW_POLICY"] = os.path.abspath(path)  # a child may run in another folder
    try:
        replace_process(options.command, environment("hedgerow._instrument:at_startup", **variables))
    except OSError as error:
        print(f"hedgerow: {options.command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does


def _check(options: argparse.Namespace) -> int:
    files = [(name, policies) for name in options.files if (policies := _load(name)) is not None]
    if len(files) < len(options.files):
        return 2

    checked = list(zip(options.files, check_chain(files, options.deadline), strict=True))
    problems = sum(len(verdict.problems) for _, verdicts in checked for verdict in verdicts)
    if options.json:
        reports = [{"file": name, "patterns": list(map(_as_json, verdicts))} for name, verdicts in checked]
        print(json.dumps({"ok": not problems, "files": reports}, indent=2, default=_sorted))
    else:
        for name, verdicts in checked:
            for verdict in verdicts:
                print(f'{name}: "{verdict.pattern}"')
                print(*(f"  {label:<17}{text}" for label, text in _rows(verdict)), "", sep="\n")
        print(f"{problems} problem{'s' * (problems > 1)}" if problems else "Everything fits.")
    return 1 if problems else 0


def _add_check(commands: Any) -> None:
    check = commands.add_parser(
        "check",
        help="show what each pattern does, and whether its worst case fits",
        description="Show what each pattern does, whether its worst case fits its time, "
        "and which settings can have no effect.",
        epilog="Exits with 0 if all is well, 1 if there is a problem, and 2 if a file cannot be loaded.",
    )
    check.add_argument(
        "files", nargs="+", metavar="FILE", help="a .toml or .json file; several are a chain, outermost first"
    )
    check.add_argument("--deadline", type=_seconds, metavar="SECONDS", help="the time that callers give")
    check.add_argument("--json", action="store_true", help="print JSON, with times in seconds")
    check.set_defaults(handle=_check)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")


def _sorted(statuses: Any) -> list[str | int]:
    return sorted(statuses, key=str)


def _as_json(verdict: Verdict) -> dict[str, Any]:
    report = dataclasses.asdict(verdict)
    del report["policy"]["fallback"], report["formula"]
    # JSON has no infinity.
    for holder, name in ((report, "worst_case"), (report, "waits"), (report["policy"], "timeout")):
        holder[name] = "inf" if holder[name] == math.inf else holder[name]
    return report


def _rows(verdict: Verdict) -> Iterator[tuple[str, str]]:
    policy = verdict.policy
    yield "timeout", duration(policy.timeout) if policy.timeout else "none"
    yield "attempt timeout", wording.attempt_timeout(policy)
    yield "safety", _safety(Match(verdict.pattern, policy))
    yield "retry", wording.retry(policy.retry) if policy.retry else "off"
    yield "hedge", wording.hedge(policy, hedged=verdict.hedged)
    yield "budget", wording.budget(policy)
    yield "breaker", wording.breaker(policy)
    if policy.rate_limit is not None:
        yield "rate limit", wording.rate_limit(policy.rate_limit)
    if policy.baggage is not None:
        yield "baggage", "sent to any host" if policy.baggage else "never sent"
    if isinstance(policy, A6Policy) and policy.wait_for_ready is not None:
        yield "wait for ready", "yes" if policy.wait_for_ready else "no"
    unlimited = policy.retry and policy.retry.attempts is None
    yield "most attempts", "as many as fit" if unlimited else str(verdict.attempts)
    yield "worst case", f"{duration(verdict.worst_case)} ({verdict.formula})"
    for problem in verdict.problems:
        yield "PROBLEM", problem


def _safety(match: Match) -> str:
    for_read, for_write = resolve_safety(match, "read"), resolve_safety(match, "write")
    if for_read == for_write:
        return for_read
    return "as each method declares" + ("" if for_read == "read" else f", but at most {for_read}")
