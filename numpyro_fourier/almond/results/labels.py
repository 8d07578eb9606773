"""Names for the axes of params and sites, and labels along them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Labels(NamedTuple):
    coords: Mapping[str, Any]
    dims: Mapping[str, Sequence[str]]

    @staticmethod
    def of(coords: Mapping[str, Any] | None, dims: Mapping[str, Any] | None) -> "Labels":
        named = {name: [x] if isinstance(x, str) else list(x) for name, x in (dims or {}).items()}
        return Labels(dict(coords or {}), named)

    def axes(self, name: str, shape: tuple[int, ...], plates: Mapping[int, str]) -> list[str]:
        """The name of each axis: the user's, or else its plate's, or else one made up."""
        if len(given := self.dims.get(name, ())) > len(shape):
            raise ValueError(f"`dims` gives '{name}' the axes {given}, but its shape is {shape}.")
        names = {**plates, **dict(enumerate(given))}
        found = [names.get(axis, f"{name}_dim_{axis}") for axis in range(len(shape))]
        for axis, size in zip(found, shape, strict=True):
            if axis in self.coords and len(self.coords[axis]) != size:
                raise ValueError(
                    f"`coords` has {len(self.coords[axis])} labels for '{axis}', but '{name}' has "
                    f"{size} elements along it. Give one label for each."
                )
        return found

    def element_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        pairs = zip(self.axes(name, shape, {}), shape, strict=True)
        ticks = [list(self.coords.get(axis, range(size))) for axis, size in pairs]
        return [name + f"[{', '.join(map(str, x))}]" * bool(x) for x in itertools.product(*ticks)]

    def check(self, variables: Mapping[str, tuple[tuple[int, ...], Mapping[int, str]]]) -> None:
        """Refuse a key that labels nothing. Each variable comes with its shape and its plates."""
        sizes: dict[str, tuple[str, int]] = {}
        named = {axis for given in self.dims.values() for axis in given}
        for name, (shape, plates) in variables.items():
            for axis, size in zip(self.axes(name, shape, plates), shape, strict=True):
                other, expected = sizes.setdefault(axis, (name, size))
                if axis in named and size != expected:
                    raise ValueError(
                        f"`dims` has '{axis}' for an axis of size {expected} in '{other}', and for "
                        f"one of size {size} in '{name}'. Give them different names."
                    )
        axes = {x for name, found in variables.items() for x in self.axes(name, *found)}
        axes |= {plate for _, plates in variables.values() for plate in plates.values()}
        for argument, given, known in (
            ("dims", self.dims, variables),
            ("coords", self.coords, axes),
        ):
            for key in given:
                if key not in (*known, "chain", "draw"):
                    raise ValueError(
                        f"`{argument}` has '{key}', which the model does not. Use one of "
                        f"{sorted(known)}."
                    )

    def ticks(self, axis: str, dimension: str, size: int) -> dict[str, Any]:
        """Coordinates for xarray. A MultiIndex becomes plain ones, which netCDF can hold."""
        given = self.coords.get(axis, range(size))
        if getattr(given, "nlevels", 1) == 1:
            return {dimension: np.asarray(given)}
        levels = {
            f"{dimension}_{k if name is None else name}": (
                dimension,
                np.asarray(given.get_level_values(k)),
            )
            for k, name in enumerate(given.names)
        }
        return {dimension: np.array([", ".join(map(str, x)) for x in given]), **levels}
