"""Helpers that all tests share."""

import asyncio
import importlib.metadata
import os
import shutil
import socket
import time

import pytest
from packaging.version import Version


def free_port():
    """Left in TIME_WAIT, so that no other test's server is given it and gets this test's calls."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def missing(what):
    """A server that is not installed skips its tests, except in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def program(name, *folders):
    return shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]])) or missing(name)


def wait_for_port(port, seconds=30):
    give_up = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port), timeout=1).close()
        except OSError:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.02)


async def eventually(condition, seconds=5):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the condition never held"
        await asyncio.sleep(0.005)


class Stopwatch:
    def __init__(self):
        self._started = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started


def needs(package, version, reason):
    """Skips a test under an older version of a library, as in `make test-lowest`."""
    older = Version(importlib.metadata.version(package)) < Version(version)
    return pytest.mark.skipif(older, reason=f"before {package} {version}, {reason}")
