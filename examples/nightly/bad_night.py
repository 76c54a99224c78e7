"""Runs a nightly job until it finishes, on a night when the vendor stalls and the job is killed half way."""

import pathlib
import subprocess
import sys
import time

from examples.nightly.mocks import serving

ROOT = pathlib.Path(__file__).parents[2]
HANG_SECONDS = 5  # with no sign of life after the vendor stalled
MOST_RUNS, LONGEST_RUN = 4, 90


def _run(job, mocks):
    """Say how one run ended."""
    command = [sys.executable, "-m", f"examples.nightly.{job}", "2030-01-01"]
    with subprocess.Popen(command, env=mocks.environment, cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        try:
            give_up = time.monotonic() + LONGEST_RUN
            while process.poll() is None and time.monotonic() < give_up:
                if mocks.stalled.wait(0.05):
                    mocks.stalled.clear()
                    if mocks.arrivals["ledger"]:  # the entry is written, and the job has not heard so
                        return "killed"
                    if _hangs(mocks):
                        return "hung"
            return {None: "hung", 0: "finished"}.get(process.returncode, "failed")
        finally:
            process.kill()


def _hangs(mocks):
    seen, give_up = len(mocks.requests), time.monotonic() + HANG_SECONDS
    while len(mocks.requests) == seen and time.monotonic() < give_up:
        time.sleep(0.05)
    return len(mocks.requests) == seen


def bad_night(job):
    """Give the rows of the demo's table for "careless" or "careful"."""
    endings = []
    with serving(stalls=[("vendor", 2), ("ledger", 3)]) as mocks:
        while "finished" not in endings and len(endings) < MOST_RUNS:
            endings.append(_run(job, mocks))
    return {
        "Runs": ", ".join(endings),
        "Hangs": endings.count("hung"),
        "Orders booked": f"{len(mocks.writes)} of {mocks.pages * mocks.page_size}",
        "Booked twice": mocks.duplicates,
    }
