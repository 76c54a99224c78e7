"""Make each task of a Celery application a `hedgerow.job`."""

import contextlib
import weakref
from typing import Any, TypeVar

from opentelemetry import context, propagate

from hedgerow._base.errors import ConfigError, needs_extra
from hedgerow._base.validation import check_flag
from hedgerow._runtime.keys import JobKeys, PartKeys
from hedgerow._serving.job import job
from hedgerow._serving.server import DEFAULT_GRACE

with needs_extra("celery"):
    from celery import Celery, signals, states

__all__ = ["intercept_app"]

_App = TypeVar("_App")

# Whether each intercepted application derives keys, and the time limits on its worker's command line.
_keys: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
_worker_limits: weakref.WeakKeyDictionary[object, tuple[float | None, ...]] = weakref.WeakKeyDictionary()


def intercept_app(app: _App, *, keys: bool = False) -> _App:
    """Run each task of `app` as a job, with its retries and time limits, and return `app`.

    Args:
        app: A `Celery` application.
        keys: Make the task's ID the job's, so that each delivery sends the same idempotency keys. Say so only
            if every task does the same work from its start when it is retried.
    """
    if not isinstance(app, Celery):
        raise ConfigError(f"app must be a Celery application, not a {type(app).__name__}")
    check_flag("keys", keys)
    if app in _keys:
        raise ConfigError("this application is already intercepted by Hedgerow")
    _keys[app] = keys
    signals.worker_init.connect(_note_limits)
    signals.task_prerun.connect(_begin)
    signals.task_postrun.connect(_end)
    return app


def _note_limits(sender: Any, **signal: object) -> None:
    _worker_limits[sender.app] = (sender.time_limit, sender.soft_time_limit)


def _timeout_and_grace(task: Any) -> tuple[float | None, float]:
    stated = (task.request.timelimit, (task.time_limit, task.soft_time_limit), _worker_limits.get(task.app))
    hard, soft = (next((pair[index] for pair in stated if pair and pair[index]), None) for index in (0, 1))
    if hard is None:
        return soft, DEFAULT_GRACE
    end = max(hard - 1, hard / 2)
    timeout = min(soft, end) if soft else max(end - DEFAULT_GRACE, end / 2)
    return timeout, end - timeout


class _EagerJob(job):
    """`apply()` makes up a new task ID each time that the job around it is delivered."""

    def _keys_within(self, outer: JobKeys | None) -> JobKeys:
        return PartKeys(outer, self._id) if outer else super()._keys_within(outer)


def _begin(task: Any, **signal: object) -> None:
    if task.app not in _keys:
        return
    request, (timeout, grace) = task.request, _timeout_and_grace(task)
    id = request.id if _keys[task.app] else None
    if id and (replaced := request.get("replaced_task_nesting")):  # `replace()` passes a task's ID on
        id = f"{id}/{replaced}"
    request.hedgerow_job = stack = contextlib.ExitStack()
    if not request.is_eager:  # a worker's thread may still hold the trace of its last task
        stack.callback(context.detach, context.attach(propagate.extract(request.headers or {})))
    kind = _EagerJob if request.is_eager else job
    stack.enter_context(kind(task.name, id=id, timeout=timeout, grace=grace, attempt=request.retries or 0))


def _end(task: Any, state: str | None, retval: object, **signal: object) -> None:
    if (stack := vars(task.request).pop("hedgerow_job", None)) is None:
        return
    if state in states.EXCEPTION_STATES and isinstance(retval, Exception):
        stack.__exit__(type(retval), retval, retval.__traceback__)
    else:
        stack.close()
