import gc
import json
import linecache
import os
import re
import subprocess
import sys
import textwrap

import pytest

from hedgerow._cli import main
from tests.test_docs import ROOT


def write(folder, files):
    for name, source in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())


def marked(folder):
    """Each `#! rule rule` in the folder's source is a finding that is expected there."""
    return {
        (str(path.relative_to(folder)), number, rule)
        for path in folder.rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        for rule in "".join(re.findall(r"#! (.*)", line)).split()
    }


def found(report):
    return {(finding["path"], finding["line"], finding["rule"]) for finding in report["findings"]}


@pytest.fixture
def audit(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, on the files given. Gives its status and output."""

    def run(files, *arguments):
        write(tmp_path, files)
        linecache.clearcache()
        capfd.readouterr()
        status = main(["audit", *(arguments or ["."])])
        return status, "".join(capfd.readouterr())

    monkeypatch.chdir(tmp_path)
    yield run
    gc.enable()


@pytest.fixture
def start(tmp_path):
    """Audits `python ARGUMENTS`. Gives the process, and a function that waits for its report."""
    started = []

    def run(*arguments, options=(), env=os.environ, cwd=tmp_path):
        output = tmp_path / "report.json"
        command = [sys.executable, "-m", "hedgerow", "audit", "--format=json", "--output", output, *options]
        env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))}
        command += ["--", sys.executable, *arguments]
        started.append(process := subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL))
        return process, lambda: {"status": process.wait(100), **json.loads(output.read_text())}

    yield run
    for process in started:
        process.terminate()
        process.wait()
