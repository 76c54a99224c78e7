"""The state that calls share within a process. It is forgotten after a fork."""

import _thread
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

# Entries kept for clients that no longer exist, so that a client built for each request finds them again.
KEPT_ENTRIES = 4096


class Resettable(Protocol):
    def reset(self) -> None: ...


State = TypeVar("State", bound=Resettable)
Key = TypeVar("Key")
Value = TypeVar("Value")

_lock = threading.Lock()
_live: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_recent: OrderedDict[Hashable, object] = OrderedDict()


def shared(kind: Callable[..., State], *arguments: Hashable, scope: Hashable = None) -> State:
    """The one `kind(*arguments)` of this process and `scope`."""
    key = (kind, arguments, scope)
    with _lock:
        state: State | None = _live.get(key)
        if state is None:
            state = _live[key] = kind(*arguments)
        _recent[key] = state
        _recent.move_to_end(key)
        if len(_recent) > KEPT_ENTRIES:
            _recent.popitem(last=False)
        return state


def kept(table: dict[Key, Value], key: Key, make: Callable[[], Value], limit: int) -> Value:
    """The entry of `key`, made if it is missing. Past `limit` entries the least recently asked for goes."""
    with _lock:
        value = table[key] = table.pop(key) if key in table else make()
        if len(table) > limit:
            del table[next(iter(table))]
        return value


def everything() -> list[Resettable]:
    with _lock:
        return list(_live.values())


def reset() -> None:
    """In place, because live clients hold on to their entries."""
    for state in everything():
        state.reset()


class _Methods(dict[object, weakref.WeakMethod[Callable[[], object]]]):
    """Each lasts as long as its object."""

    def add(self, method: Callable[[], object]) -> None:
        key = object()
        self[key] = weakref.WeakMethod(method, lambda _: self.pop(key))

    def run(self) -> None:
        for reference in list(self.values()):
            if method := reference():
                method()


def _process() -> object:
    """Changes with a fork, and when gevent patches threads. Neither leaves older locks and threads usable."""
    return os.getpid(), _thread.get_ident


_state_of = _process()
# If uWSGI forks while another thread holds the GIL, the worker hangs. So under uWSGI no thread is started
# until Hedgerow is first used.
_threads_of = None if "uwsgi" in sys.modules else _state_of
_noticing: dict[object, Any] = {}  # a lock for each process, since an inherited one may be held
_resets, _restarts = _Methods(), _Methods()

# Registers a method that drops the state inherited from the parent. It must start no thread.
on_fork = _resets.add


def _drop_inherited_state() -> None:
    global _state_of, _lock
    if _state_of != _process():
        # Any lock may have been held by a thread that the child does not have.
        _state_of, _lock = _process(), threading.Lock()
        reset()
        _resets.run()


def notice_fork() -> None:
    """Called wherever the application comes in, since uWSGI's forks run none of Python's hooks."""
    global _threads_of
    if _threads_of != (process := _process()):
        with _noticing.setdefault(process, threading.RLock()):
            if _threads_of != process:
                _drop_inherited_state()
                _threads_of = process
                _restarts.run()


def start_in_each_process(start: Callable[[], object]) -> None:
    """Start background work, and again in a child: at its first use, since gevent may yet patch threads."""
    if _threads_of is not None:
        notice_fork()
        start()
    _restarts.add(start)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_state)
