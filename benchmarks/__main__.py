"""Runs the benchmarks one after another, each in a fresh process.

`python -m benchmarks [NAME...]`, or `python -m benchmarks NAME OPTION...` to give one its options.
"""

import subprocess
import sys

NAMES = (
    "arena",
    "worlds",
    "overhead",
    "instrument",
    "tail",
    "scale",
    "overload",
    "shedding",
    "idempotency",
    "fleet",
    "audit",
    "soak",
)

if __name__ == "__main__":
    names, options = sys.argv[1:] or NAMES, []
    if len(names) > 1 and names[1].startswith("-"):
        names, options = names[:1], names[1:]
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"there is no benchmark {unknown[0]!r}; they are {', '.join(NAMES)}")
    for name in names:
        print(f"## {name}\n", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], check=True)
