"""Finds the files, and checks each."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from hedgerow_audit.reading.faults import faults_in
from hedgerow_audit.reading.project import UNREADABLE, Project
from hedgerow_audit.report import Finding, Report

_SECONDS_FOR_A_FILE = 30


def read(paths: Sequence[str], excludes: Callable[[str], bool]) -> Report:
    report, project = Report(), Project()
    found = (one for path in paths for one in (_files_in(path, report) if os.path.isdir(path) else [path]))
    files = sorted({os.path.normpath(file) for file in found if not excludes(file)})
    gc.disable()  # syntax trees have no cycles, and searching them for some takes as long as parsing
    for number, file in enumerate(files, 1):
        if number % 200 == 0 and sys.stderr.isatty():
            print(f"Reading file {number} of {len(files)}", file=sys.stderr, end="\r")
        project.give_up_at = time.monotonic() + _SECONDS_FOR_A_FILE
        try:
            for node, rule, detail in faults_in(project.parse(os.path.abspath(file))):
                report.findings += [Finding(file, node.lineno, rule, detail, node.end_lineno or node.lineno)]
        except UNREADABLE as error:
            report.errors.append(f"{file} was not read: {error}")
    report.counts = {"Files": len(files), "not read": len(report.errors)}
    return report


def _files_in(path: str, report: Report) -> Iterator[str]:
    # Links to folders are not followed, so there can be no loop.
    for folder, folders, names in os.walk(path, onerror=lambda error: report.errors.append(str(error))):
        if "pyvenv.cfg" in names or "conda-meta" in folders:  # an environment
            folders.clear()
        folders[:] = [name for name in folders if name[0] != "." and name != "site-packages"]
        files = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        yield from filter(os.path.isfile, files)
