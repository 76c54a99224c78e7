"""`hedgerow audit`: its options, the command that it watches, and what settings and comments leave out."""

import argparse
import json
import linecache
import math
import os
import re
import sys
import tempfile
import threading
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from hedgerow._launch import environment, run_and_wait
from hedgerow_audit.reading.files import read
from hedgerow_audit.report import FORMATS, RULES, Finding, Report


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hedgerow audit",
        usage="%(prog)s [options] PATH...\n       %(prog)s [options] -- COMMAND...",
        description="Find missing timeouts and faulty retries, by reading source or by watching a command.",
        epilog="Exits with 1 for findings; otherwise with 2 if something could not be audited, or else 0.",
    )
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a file or folder to read")
    parser.add_argument("--deadline", type=float, metavar="SECONDS", help="the time that a call may take")
    parser.add_argument("--format", choices=FORMATS, default="text")
    parser.add_argument("--output", metavar="FILE", help="write the report here, not to standard output")
    split = argv.index("--") if "--" in argv else len(argv)
    options, command = parser.parse_intermixed_args(argv[:split]), argv[split + 1 :]
    if bool(options.paths) == bool(command):
        parser.error("give either paths to read, or `--` and a command to run")
    if options.deadline is not None and not (command and options.deadline > 0):
        parser.error("--deadline takes a number of seconds above 0, and needs a command to run")
    try:
        settings = _load_settings(Path.cwd())
        # It is opened first, since a long run must not end with nowhere to put its report.
        with open(options.output or os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as output:
            report = watch(command, options.deadline) if command else read(options.paths, settings.excludes)
            report.findings = sorted(filter(settings.reports, set(report.findings)))
            print(FORMATS[options.format](report), file=output)
    except (OSError, ValueError) as error:
        print(f"hedgerow audit: {error}", file=sys.stderr)
        return 2
    return 1 if report.findings else 2 if report.errors else 0


def watch(command: Sequence[str], deadline: float | None) -> Report:
    with tempfile.TemporaryDirectory(prefix="hedgerow-audit-") as folder:
        log, ended = Path(folder, "calls"), threading.Event()
        threading.Thread(target=_show_progress, args=(log, ended), daemon=True).start()
        variables = environment("hedgerow_audit.running.recorder:start", HEDGEROW_AUDIT=str(log))
        status = run_and_wait(command, variables)
        ended.set()
        if not log.exists():
            raise ValueError(f"{command[0]} started no Python that has Hedgerow and reads PYTHONPATH")
        records = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
    report = Report(errors=sorted({kind for kind, _, _ in records if isinstance(kind, str)}))
    if status:
        report.errors.append(f"the command ended with status {status}, so it may not have made all its calls")
    worst = {str(record[0]): record for record in sorted(records, key=lambda record: record[1]) if record[2]}
    for site, seconds, times in worst.values():
        faults, line, end = site.pop("faults"), site["line"], site.pop("last_line") or site["line"]
        if deadline and seconds > deadline:
            faults.append(("over-deadline", f"{times['arithmetic']}, of {deadline:g} s"))
        report.findings += [Finding(site["path"], line, rule, text, end) for rule, text in faults if line]
        report.calls.append(site | times | {"worst_case": seconds if seconds < math.inf else None})
    report.counts = {"Call sites in your code": sum(bool(call["line"]) for call in report.calls)}
    return report


def _show_progress(log: Path, ended: threading.Event) -> None:
    while sys.stderr.isatty() and not ended.wait(10):
        count = log.read_text().count("\n") if log.exists() else 0
        print(f"hedgerow audit: still running; calls recorded: {count}", file=sys.stderr)


class Settings(NamedTuple):
    root: Path
    select: Sequence[str] = tuple(RULES)
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def excludes(self, path: str) -> bool:
        """A pattern matches a path from the project's root, or the name of any file or folder in it."""
        parts = Path(os.path.relpath(path, self.root)).parts if self.exclude else ()
        names = [*parts, *("/".join(parts[: end + 1]) for end in range(len(parts)))]
        return any(fnmatch(name, Path(pattern).as_posix()) for pattern in self.exclude for name in names)

    def reports(self, finding: Finding) -> bool:
        source = "".join(linecache.getlines(finding.path)[finding.line - 1 : finding.last_line])
        source = re.sub(r"(?i)#\s*noqa:[^#\n]*\bS113\b", "# hedgerow: ignore[no-timeout]", source)
        silenced = re.findall(r"[\w-]+", " ".join(re.findall(r"#\s*hedgerow:\s*ignore\s*\[(.*?)]", source)))
        return finding.rule in {*self.select} - {*self.ignore, *silenced} and not self.excludes(finding.path)


def _load_settings(folder: Path) -> Settings:
    """From the nearest pyproject.toml that has the table."""
    for path in filter(Path.is_file, (root / "pyproject.toml" for root in (folder, *folder.parents))):
        try:
            table = tomllib.loads(path.read_text("utf-8-sig"))["tool"]["hedgerow"]["audit"]
            for key, values in table.items():
                if key not in ("select", "ignore", "exclude"):
                    raise ValueError(f"[tool.hedgerow.audit] has {key!r}; expected select, ignore or exclude")
                if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
                    raise ValueError(f"{key} must be a list of strings, not {values!r}")
                if key != "exclude" and (unknown := [value for value in values if value not in RULES]):
                    raise ValueError(f"{key} names {unknown[0]!r}; the rules are {', '.join(RULES)}")
            return Settings(path.parent, **table)
        except KeyError:
            continue
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}: {error}") from None
    return Settings(folder)
