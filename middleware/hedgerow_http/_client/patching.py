"""Replacing a method of one object, without changing its class for other objects."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any


def wrap(subject: object, name: str, wrapper: Callable[..., Any], *, weak: bool = False) -> None:
    """Have `subject.name(...)` call `wrapper(subject, method, ...)`, unless it does already.

    The class's method is looked up at each call, since a user's test may patch it later. `weak` makes no
    reference cycle, for a blocking method of an object whose sockets close when it is dropped.
    """
    own = vars(subject).get(name)
    if getattr(own, "hedgerow_wrapper", None) is wrapper:
        return
    reference: Callable[[], object] = weakref.ref(subject) if weak else lambda: subject

    def wrapped(*args: object, **kwargs: object) -> Any:
        subject, method = reference(), own
        if method is None:
            method = getattr(type(subject), name)
            if hasattr(type(method), "__get__"):  # a mock has none
                method = method.__get__(subject)
        return wrapper(subject, method, *args, **kwargs)

    async def awaited(*args: object, **kwargs: object) -> Any:
        return await wrapped(*args, **kwargs)

    # Mocking tools choose their stand-in by whether a method is async.
    vars(subject)[name] = chosen = awaited if not weak and inspect.iscoroutinefunction(wrapper) else wrapped
    vars(chosen).update(hedgerow_wrapper=wrapper, hedgerow_own=own)


def shallow_copy(subject: object) -> object:
    """A copy whose wrapped methods act on it. Those of `copy.copy`'s would act on the original."""
    other = object.__new__(type(subject))
    vars(other).update(vars(subject))
    for name, method in vars(subject).items():
        # A wrapper made with `functools.wraps` inherits our attributes, but is not ours to replace.
        marks = vars(method) if inspect.isfunction(method) else {}
        if "hedgerow_own" in marks and "__wrapped__" not in marks:
            if (own := marks["hedgerow_own"]) is None:
                del vars(other)[name]
            else:
                vars(other)[name] = own
            wrap(other, name, marks["hedgerow_wrapper"])
    return other


@functools.cache
def mixed(ours: type, theirs: type) -> Any:
    """A subclass of both, under their name."""
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
