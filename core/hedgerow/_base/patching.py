"""Replacing methods of one object, without changing its class for other objects."""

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
    vars(chosen)["hedgerow_wrapper"] = wrapper


class Mixin:
    def __new__(cls, *args: object, **kwargs: object) -> Any:
        """`type(client)()` makes a plain client."""
        return cls.__bases__[-1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Hides that of the user's class, which would register ours or reset its settings."""


def mix_in(subject: Any, ours: Any, method: str) -> None:
    """Put a `Mixin` in front of the object's class.

    If `method` was replaced on the object itself, as by a mock, ours is given that as `hedgerow_own`.
    """
    subject.__class__ = mixed(ours, subject.__class__)
    if own := vars(subject).get(method):
        vars(subject)[method] = functools.partial(getattr(ours, method), subject, hedgerow_own=own)


@functools.cache
def mixed(ours: Any, theirs: Any) -> Any:
    """A subclass of both, under their name."""
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
