"""Keeping NumPy's BLAS on one thread for the length of a fit.

A fit makes thousands of small matrix products. Threads gain nothing on them, and on a busy machine
they wait for one another so long that the fit takes ten times as long.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

_lock = threading.Lock()
_saved: list[int] = []


@functools.cache
def _controls() -> tuple[Callable[[], int], Callable[[int], None]]:
    """The getter and setter of the OpenBLAS in NumPy's wheels. Any other BLAS is left alone."""
    package = Path(np.__file__).parent
    for path in [
        *package.parent.glob("numpy.libs/*openblas*"),
        *package.glob(".dylibs/*openblas*"),
    ]:
        try:
            library = ctypes.CDLL(str(path))
            return (
                library.scipy_openblas_get_num_threads64_,
                library.scipy_openblas_set_num_threads64_,
            )
        except (OSError, AttributeError):
            continue
    return (lambda: 1), (lambda count: None)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The last caller to leave restores the count that the first one found."""
    get_threads, set_threads = _controls()
    with _lock:
        _saved.append(get_threads())
        set_threads(1)
    try:
        yield
    finally:
        with _lock:
            set_threads(_saved.pop())
