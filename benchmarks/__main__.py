"""Runs the benchmarks one after another, each in a fresh process: `python -m benchmarks [NAME...]`."""

import subprocess
import sys

NAMES = ("overhead", "tail", "outage", "scale", "overload", "idempotency", "fleet", "soak")

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(f"## {name}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
