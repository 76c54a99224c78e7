"""`hedgerow run`."""

import argparse
import os
import sys
from typing import Any

from hedgerow._base.errors import ConfigError
from hedgerow._launch import environment, replace_process
from hedgerow._policy.files import load

_DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
# Under opentelemetry-instrument, each of these would add a second CLIENT span.
_STOCK_CLIENTS = "requests,httpx,httpx2,aiohttp-client,grpc_client,grpc_aio_client"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a program with hedgerow.instrument() in force",
        description="Run a command, with hedgerow.instrument() in force in each of its Python processes.",
        epilog="Exits as the command does, or with 2 if the policy cannot be loaded.",
    )
    parser.add_argument(
        "--policy",
        metavar="FILE",
        default=os.environ.get("HEDGEROW_POLICY") or None,
        help="a .toml or .json file, which is watched (default: $HEDGEROW_POLICY)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    parser.set_defaults(handle=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    variables = {_DISABLED: ",".join(filter(None, (os.environ.get(_DISABLED), _STOCK_CLIENTS)))}
    if not command:
        return _fail("give the command to run, as in: hedgerow run -- python app.py", 2)
    if options.policy is not None:
        try:
            load(options.policy)
        except ConfigError as error:
            return _fail(str(error), 2)
        except OSError as error:
            return _fail(f"{options.policy}: {error.strerror}", 2)
        variables["HEDGEROW_POLICY"] = os.path.abspath(options.policy)  # a child may run in another folder
    try:
        replace_process(command, environment("hedgerow:instrument", **variables))
    except OSError as error:  # with a shell's statuses
        return _fail(f"{command[0]}: {error.strerror}", 127 if isinstance(error, FileNotFoundError) else 126)


def _fail(message: str, status: int) -> int:
    print(f"hedgerow: {message}", file=sys.stderr)
    return status
