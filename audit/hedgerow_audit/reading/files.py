"""Finds the files, and checks each."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence

from hedgerow_audit.reading.project import UNREADABLE, Project, Scope
from hedgerow_audit.reading.retries import retry_faults
from hedgerow_audit.reading.timeouts import missing_timeouts
from hedgerow_audit.report import Finding, Report

_SKIPPED = re.compile(r"\..*|site-packages|node_modules")


def read(paths: Sequence[str], excludes: Callable[[str], bool]) -> Report:
    report, project = Report(), Project()
    found = {os.path.normpath(file) for path in paths for file in _python_files(path, report)}
    files = sorted(file for file in found if not excludes(file))
    # Syntax trees are many small objects, and collecting at the usual rate would take longer than parsing.
    gc.set_threshold(100_000)
    unread = 0
    for number, file in enumerate(files, 1):
        if number % 200 == 0 and sys.stderr.isatty():
            print(f"Reading file {number} of {len(files)}", file=sys.stderr, end="\r")
        try:
            report.findings += _check(project.parse(os.path.abspath(file)), file)
        except UNREADABLE as error:
            unread += 1
            report.errors.append(f"{file} was not read: {error}")
    report.summary = f"Read {len(files) - unread} of {len(files)} files."
    return report


def _check(module: Scope, path: str) -> Iterator[Finding]:
    for call, library in missing_timeouts(module):
        yield Finding(path, call.lineno, "no-timeout", library, "", call.end_lineno or 0)
    for node, rule, library, detail in (fault for scope in module.subtree() for fault in retry_faults(scope)):
        yield Finding(path, node.lineno, rule, library, detail, node.end_lineno or 0)


def _python_files(path: str, report: Report) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    # Links to folders are not followed, so there can be no loop.
    for folder, folders, names in os.walk(path, onerror=lambda error: report.errors.append(str(error))):
        if "pyvenv.cfg" in names or "conda-meta" in folders:  # an environment
            folders.clear()
        folders[:] = [name for name in folders if not _SKIPPED.fullmatch(name)]
        files = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        yield from filter(os.path.isfile, files)
