"""Keeps Python's cycle collector out of calls that hold a few objects for each tensor.

Those objects form no cycles, but their number triggers full collections. With torch imported,
one of these takes longer than the whole call.
"""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Callable

# One entry for each running call that disabled the collector.
_active_pauses: set[object] = set()


def _wrap_function[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    @functools.wraps(function)
    def run_paused(*args: P.args, **kwargs: P.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        token = object()
        try:
            _active_pauses.add(token)
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()
            _active_pauses.discard(token)

    return run_paused


def pause_gc[**P, Result]() -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """Decorate a function to run with the cycle collector disabled."""
    return _wrap_function


def _resume_in_child() -> None:
    """The threads that would enable the collector again do not exist in a forked child."""
    if _active_pauses:
        _active_pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
