"""How much is left of a fit: the nats still to gain, and a second bar for long loops."""

from collections.abc import Collection, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_DELAY = 2.0  # seconds, within which a loop needs no bar


@dataclass
class Left:
    nats: float | None = None

    def __str__(self) -> str:
        return "" if self.nats is None else f", about {self.nats:.2g} to gain"


shown: ContextVar[Left | None] = ContextVar("shown", default=None)


def to_gain(nats: float) -> None:
    if left := shown.get():
        left.nats = nats


def counted(items: Collection[T], what: str) -> Iterable[T]:
    return tqdm(items, what, leave=False, delay=_DELAY) if shown.get() else items
