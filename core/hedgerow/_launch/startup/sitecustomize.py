"""Python imports this as it starts, when this folder leads PYTHONPATH. That Python may lack Hedgerow."""

import importlib
import os
import pkgutil
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_execv = os.execv


def _lead_python_path() -> None:
    if _HERE in (paths := os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        os.environ["PYTHONPATH"] = os.pathsep.join([_HERE, *(path for path in paths if path != _HERE)])


def _execv_in_the_lead(*args: Any) -> Any:
    """A launcher such as opentelemetry-instrument puts its own sitecustomize first, and would hide this."""
    _lead_python_path()
    _execv(*args)


def _import_the_hidden_sitecustomize() -> None:
    sys.path[:] = [path for path in sys.path if path != _HERE]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _import_the_hidden_sitecustomize()
finally:
    _lead_python_path()
    vars(os)["execv"] = _execv_in_the_lead
    for _hook in os.environ.get("HEDGEROW_STARTUP", "").split():
        try:
            pkgutil.resolve_name(_hook)()
        except Exception as error:
            print(f"hedgerow: {sys.executable} runs without Hedgerow: {error}", file=sys.stderr)
