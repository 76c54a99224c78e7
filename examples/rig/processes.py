"""Child processes that end with their parent."""

import asyncio
import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(command, **options):
    """The child must end when its standard input closes. Its own session keeps Ctrl-C from it."""
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, start_new_session=True, **options)


def stop(*children, seconds=5):
    """Ask them to end, and kill any that takes longer than `seconds`."""
    for child in children:
        for pipe in filter(None, (child.stdin, child.stdout)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
    give_up = time.monotonic() + seconds
    for child in children:
        try:
            child.wait(max(give_up - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


async def _interruptible(main):
    try:
        await main
    except Exception:
        # Ctrl-C also ends a child that has yet to enter its own session, and that may be noticed first.
        if asyncio.current_task().cancelling():
            raise asyncio.CancelledError from None
        raise


def run(main):
    """Run a program's coroutine, so that Ctrl-C and SIGTERM both unwind it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in background jobs
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        asyncio.run(_interruptible(main))
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        sys.exit(130)
    except ChildProcessError as error:
        sys.exit(str(error))
