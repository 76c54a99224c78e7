"""Finds the grpc-js programs. Install them with `npm install --prefix tests/peers/node`."""

from pathlib import Path

from tests.support import missing, program

_FOLDER = Path(__file__).parent / "node"


def node_command(script):
    if not (_FOLDER / "node_modules").is_dir():
        missing("grpc-js (npm install --prefix tests/peers/node)")
    return program("node"), _FOLDER / script
