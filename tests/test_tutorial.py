"""The tutorial is followed from top to bottom, and gives the answers that it shows."""

import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys
import time

from tests.support import program
from tests.test_docs import FENCE, TUTORIAL

# What the page tells its reader to start, by the file that it serves.
SERVICES = {"stock.py": ("python stock.py", "50051"), "shop.py": ("uvicorn shop:app --port 8000", "8000")}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def without_times(text):
    return re.sub(r"[\d.]+(s| ms)\b", "", text).split()


def patched(text, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    assert text.count(old) == 1, old
    return text.replace(old, new)


class Reader:
    def __init__(self, folder, python):
        self.folder, self.running, self.definitions = folder, {}, ""
        self.ports = {port: free_port() for _, port in SERVICES.values()}
        self.environment = {**os.environ, "PATH": f"{pathlib.Path(python).parent}:{os.environ['PATH']}"}

    def on_free_ports(self, text):
        return re.sub("|".join(self.ports), lambda port: self.ports[port[0]], text)

    def shell(self, command):
        command = ["bash", "-c", self.on_free_ports(f"{self.definitions}\n{command}")]
        return subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)

    def save(self, name, text):
        (self.folder / name).write_text(self.on_free_ports(text))
        self.stop(name)

    def stop(self, name):
        if process := self.running.pop(name, None):
            process.kill()
            process.wait()

    def start(self):
        for name, (command, port) in SERVICES.items():
            if name not in self.running:
                with (self.folder / f"{name}.log").open("w") as log:
                    self.running[name] = subprocess.Popen(
                        self.on_free_ports(command).split(),
                        cwd=self.folder,
                        env=self.environment,
                        stdout=log,
                        stderr=log,
                    )
            while not self.is_listening(port):
                assert self.running[name].poll() is None, self.log(name)
                time.sleep(0.05)

    def is_listening(self, port):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.ports[port])):
            return True
        return False

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def follow(self, language, code):
        first, _, rest = code.partition("\n")
        if language in ("proto", "python"):
            self.save(first.split()[1], code)
        elif language == "diff":
            name = first.split()[1]
            self.save(name, patched((self.folder / name).read_text(), rest))
        elif language == "sh" and "pip install" not in code:
            assert (ran := self.shell(first)).returncode == 0, ran.stderr
            self.definitions = rest
        elif language == "console":
            self.start()
            for command, shown in re.findall(r"\$ (.*)\n(.*)", code):
                assert without_times(self.shell(command).stdout) == without_times(shown), command
        elif language == "text":
            give_up = time.monotonic() + 10
            while not all(map(self.has_logged, code.splitlines())):
                assert time.monotonic() < give_up, self.log("shop.py")
                time.sleep(0.05)

    def has_logged(self, line):
        return without_times(line) in map(without_times, self.log("shop.py").splitlines())


def follow_the_tutorial(folder, python):
    page, reader = TUTORIAL.read_text(), Reader(folder, python)
    assert all(f"`{command}`" in page for command, _ in SERVICES.values())
    try:
        for _, language, code in FENCE.findall(page):
            reader.follow(language, code)
    finally:
        for name in SERVICES:
            reader.stop(name)


def test_the_tutorial_gives_what_it_shows(tmp_path):
    program("curl")
    follow_the_tutorial(tmp_path, sys.executable)
