"""Finds the files, and checks each."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from hedgerow_audit.reading.project import UNREADABLE, Project
from hedgerow_audit.reading.retries import retry_faults
from hedgerow_audit.reading.timeouts import missing_timeouts
from hedgerow_audit.report import Finding, Report

_SECONDS_FOR_A_FILE = 30


def read(paths: Sequence[str], excludes: Callable[[str], bool]) -> Report:
    report, project = Report(), Project()
    found = {os.path.normpath(file) for path in paths for file in _python_files(path, report)}
    files = sorted(file for file in found if not excludes(file))
    gc.disable()  # syntax trees have no cycles, and searching them for some takes as long as parsing
    for number, file in enumerate(files, 1):
        if number % 200 == 0 and sys.stderr.isatty():
            print(f"Reading file {number} of {len(files)}", file=sys.stderr, end="\r")
        project.give_up_at = time.monotonic() + _SECONDS_FOR_A_FILE
        try:
            module = project.parse(os.path.abspath(file))
            for node, rule, library, detail in (*missing_timeouts(module), *retry_faults(module)):
                report.findings += [Finding(file, node.lineno, rule, library, detail, node.end_lineno or 0)]
        except UNREADABLE as error:
            report.errors.append(f"{file} was not read: {error}")
    report.summary = f"Files: {len(files)}; not read: {len(report.errors)}."
    return report


def _python_files(path: str, report: Report) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    # Links to folders are not followed, so there can be no loop.
    for folder, folders, names in os.walk(path, onerror=lambda error: report.errors.append(str(error))):
        if "pyvenv.cfg" in names or "conda-meta" in folders:  # an environment
            folders.clear()
        folders[:] = [name for name in folders if name[0] != "." and name != "site-packages"]
        files = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        yield from filter(os.path.isfile, files)
