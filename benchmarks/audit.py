"""How long `hedgerow audit` takes to read source, beside `ast.parse` alone.

The project is 500 files of the network libraries installed here, copied ten times.
"""

import ast
import gc
import pathlib
import shutil
import statistics
import sysconfig
import tempfile
import time
import warnings

from benchmarks.support import print_table
from hedgerow_audit.reading.files import read

ROUNDS = 3
PACKAGES = ("aiohttp", "boto3", "botocore", "celery", "kombu", "sqlalchemy")


def parse(folder):
    for file in folder.rglob("*.py"):
        ast.parse(file.read_bytes())


def audit(folder):
    assert not read([str(folder)], lambda path: False).errors
    gc.enable()  # the command turns it off


def seconds(function, *args):
    started = time.process_time()
    function(*args)
    return time.process_time() - started


def main():
    warnings.simplefilter("ignore")
    installed = pathlib.Path(sysconfig.get_path("purelib"))
    files = [file for package in PACKAGES for file in sorted((installed / package).rglob("*.py"))][:500]
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        for copy in range(10):
            for file in files:
                target = folder / str(copy) / file.relative_to(installed)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)
        cases = [(parse, folder), (audit, folder), (audit, folder / "0")]
        rounds = [[seconds(*case) for case in cases] for _ in range(ROUNDS)]
    parsing, reading, tenth = map(statistics.median, zip(*rounds, strict=True))
    row = [f"{parsing:.1f} s", f"{reading:.1f} s", f"{reading / parsing:.2f}x", f"{reading / tenth:.1f}x"]
    print_table(["ast.parse, 5,000 files", "audit", "audit / ast.parse", "5,000 files / 500 files"], [row])


if __name__ == "__main__":
    main()
