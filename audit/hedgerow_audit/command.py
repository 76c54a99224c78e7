"""The command line of `hedgerow audit`, and what `[tool.hedgerow.audit]` and comments leave out."""

import argparse
import linecache
import os
import re
import sys
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from hedgerow_audit.reading.files import read
from hedgerow_audit.report import FORMATS, RULES, Finding
from hedgerow_audit.running.watch import watch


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
        numbers = range(finding.line, max(finding.line, finding.last_line) + 1)
        source = "".join(linecache.getline(finding.path, number) for number in numbers)
        silenced = re.findall(r"[\w-]+", " ".join(re.findall(r"#\s*hedgerow:\s*ignore\s*\[(.*?)]", source)))
        if re.search(r"#\s*noqa:.*\bS113\b", source, re.IGNORECASE):
            silenced.append("no-timeout")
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
