"""Starting a command so that each Python process in it first calls a function of ours."""

import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn


def environment(hook: str, **variables: str) -> dict[str, str]:
    """This process's environment, in which Python calls `hook`, given as "module:function", as it starts."""
    hooks = [*os.environ.get("HEDGEROW_STARTUP", "").split(), hook]
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        **variables,
        "HEDGEROW_STARTUP": " ".join(dict.fromkeys(hooks)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def replace_process(command: Sequence[str], env: dict[str, str]) -> NoReturn:
    """Become the command, so that its signals and exit status are this process's. May raise `OSError`."""
    if os.name == "nt":  # where exec starts a second process, and does not wait for it
        raise SystemExit(subprocess.call(command, env=env))
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), env)


def run_and_wait(command: Sequence[str], env: dict[str, str]) -> int:
    """Run the command, pass signals on to it, and give `Popen.returncode`. May raise `OSError`."""
    child = subprocess.Popen(command, env=env)

    def pass_on(number: int, frame: object) -> None:
        if number != signal.SIGINT or not os.isatty(0):  # a terminal sends Ctrl-C to the command too
            child.send_signal(number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    before = {each: signal.signal(each, pass_on) for each in signal.Signals if each.name in names}
    try:
        return child.wait()
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
