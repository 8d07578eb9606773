"""A second progress bar, for the loops within one step that take long on large data."""

from collections.abc import Collection, Iterable
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_DELAY = 2.0  # seconds, within which a loop needs no bar

shown: ContextVar[bool] = ContextVar("shown", default=False)


def counted(items: Collection[T], what: str) -> Iterable[T]:
    return tqdm(items, what, leave=False, delay=_DELAY) if shown.get() else items
