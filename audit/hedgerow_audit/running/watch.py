"""Runs a command, and reports what its processes recorded."""

import json
import math
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from hedgerow._launch import environment, run_and_wait
from hedgerow_audit.report import Finding, Report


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
        faults = site.pop("faults")
        if deadline and seconds > deadline:
            faults.append(("over-deadline", "", f"{times['arithmetic']}, of {deadline:g} s"))
        report.findings += [Finding(site["path"], site["line"], *fault) for fault in faults if site["line"]]
        report.calls.append(site | times | {"worst_case": seconds if seconds < math.inf else None})
    report.summary = f"Call sites in your code: {sum(bool(call['line']) for call in report.calls)}."
    return report


def _show_progress(log: Path, ended: threading.Event) -> None:
    while sys.stderr.isatty() and not ended.wait(10):
        count = log.read_text().count("\n") if log.exists() else 0
        print(f"hedgerow audit: still running; calls recorded: {count}", file=sys.stderr)
