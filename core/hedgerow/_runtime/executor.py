"""A thread pool that carries the context into its jobs."""

import concurrent.futures
import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ThreadPoolExecutor(concurrent.futures.ThreadPoolExecutor):
    """The standard pool, but each job inherits the deadline and trace of the code that submits it.

    Args:
        max_workers: The most threads, or None for the standard library's default.
        thread_name_prefix: The start of each thread's name.
        initializer: Runs once in each thread. Context variables that it sets do not reach the jobs.
        initargs: The arguments of `initializer`.
    """

    def submit(
        self, fn: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> concurrent.futures.Future[Result]:
        return super().submit(contextvars.copy_context().run, functools.partial(fn, *args, **kwargs))
