"""The NumPyro model that a formula stands for."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import constraints

import numpyro_fourier as nf
from numpyro_fourier.mixed.families import FAMILIES, LINKS, Given, inflated

MEAN, DISPERSION, ZEROS = "beta", "dispersion", "zero_inflation"
_START_DF = 5.0  # heavy enough that an outlier does not lead the first steps


def _declared(name: str, centred: bool) -> str:
    return f"{name}_centred" if centred else name


class Effects(NamedTuple):
    name: str
    groups: int
    dim: int
    correlated: bool
    shape: Literal["normal", "learned"]
    centred: bool

    @property
    def site(self) -> str:
        return _declared(self.name, self.centred)

    def __call__(self, design: dict[str, Any]) -> Any:
        dim = None if self.dim == 1 else self.dim
        b = nf.random_effects(
            self.site, self.groups, dim, correlated=self.correlated, shape=self.shape
        )
        if self.centred:
            numpyro.deterministic(self.name, b @ design["centring"].T)
        if dim is None:
            return b[design["group"]] * design.get("Z", 1.0)
        return (b[design["group"]] * design["Z"]).sum(-1)


class Linear(NamedTuple):
    """A linear predictor."""

    name: str
    size: int
    held: int  # leading coefficients that are zero, as an intercept beside cutpoints is
    centred: bool
    effects: tuple[Effects, ...]

    @property
    def param(self) -> str:
        return _declared(self.name, self.centred)

    def __call__(self, design: dict[str, Any]) -> Any:
        own = design[self.name]
        eta = jnp.zeros(len(own["X"])) + own.get("offset", 0.0)
        if self.size:
            coefs = numpyro.param(self.param, jnp.zeros(self.size))
            eta += own["X"] @ coefs
            if self.centred:
                numpyro.deterministic(self.name, own["centring"][self.held :, self.held :] @ coefs)
        return sum((x(design[x.name]) for x in self.effects), eta)


@dataclass(frozen=True)
class Model:
    """Call it with the two items of ``MixedFit.args``, or without the second to simulate."""

    family: str
    link: str
    response: str
    categories: int
    linears: tuple[Linear, ...]

    @property
    def dispersion(self) -> str | None:
        """The param, if the family has one and no formula gives it."""
        modelled = any(x.name == DISPERSION for x in self.linears)
        return None if modelled else FAMILIES[self.family].dispersion

    @property
    def effects(self) -> list[Effects]:
        return [x for linear in self.linears for x in linear.effects]

    def given(self, etas: dict[str, Any], params: dict[str, Any], extra: Any) -> Given:
        dispersion = (
            jnp.exp(etas[DISPERSION]) if DISPERSION in etas else params.get(str(self.dispersion))
        )
        return Given(LINKS[self.link], etas[MEAN], dispersion, extra)

    def __call__(self, design: dict[str, Any], y: Any = None) -> None:
        etas, params, extra = {x.name: x(design) for x in self.linears}, {}, design.get("trials", 1)
        if name := self.dispersion:
            params[name] = numpyro.param(name, 1.0, constraint=constraints.positive)
        if self.family == "student_t":
            # So that the normal is a boundary, like a variance of zero, and not infinitely far.
            extra = 1 / numpyro.param("inverse_df", 1 / _START_DF, constraint=constraints.positive)
        if self.family == "ordinal":
            start = np.arange(1, self.categories) - self.categories / 2
            extra = numpyro.param("cutpoints", start, constraint=constraints.ordered_vector)
        found = FAMILIES[self.family].distribution(self.given(etas, params, extra))
        weights = nf.frequency_weights(design["weights"]) if "weights" in design else nullcontext()
        with numpyro.plate("rows", len(etas[MEAN])), weights:
            numpyro.sample(
                self.response, inflated(found, etas[ZEROS]) if ZEROS in etas else found, obs=y
            )
