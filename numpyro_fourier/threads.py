"""Keeping NumPy's BLAS on one thread for the length of a fit.

A fit makes thousands of small matrix products. Threads gain nothing on them, and on a busy machine
they wait for one another so long that the fit takes ten times as long.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits: list[ExitStack] = []


@functools.cache
def _blas() -> ThreadpoolController:
    """Finding the loaded libraries takes milliseconds, so do it once."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The last caller to leave restores the counts that the first one found."""
    with _lock:
        _limits.append(ExitStack())
        _limits[-1].enter_context(_blas().limit(limits=1))
    try:
        yield
    finally:
        # Fits on different threads may end in any order, so undo the newest limit, not our own.
        with _lock:
            _limits.pop().close()
