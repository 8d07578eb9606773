"""What is known of a model before any number is computed."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Params = dict[str, Any]
Shape = tuple[int, ...]


class Refused(ValueError):
    """The model has a site that ALMOND cannot treat correctly."""


class Series(NamedTuple):
    """What a penalty site says of the Fourier series that it smooths."""

    name: str
    auto: bool
    standardized: bool
    base_of: str | None = None  # another series, if these coefficients shape its base


class Site(NamedTuple):
    """A sample site. ``shape`` is that of its log density, one entry for each element."""

    name: str
    kind: Literal["latent", "discrete", "observed", "factor", "penalty"]
    shape: Shape
    plates: tuple[tuple[str, int], ...]  # each plate's name and axis in `shape`
    event: Shape = ()  # a latent's further axes, in unconstrained space
    drawable: bool = False  # a latent for which draws from the prior can be proposed
    masked: bool = False
    scaled: bool = False
    scanned: bool = False
    counted: bool = False  # data whose terms are probabilities, and so never above 0
    computed_support: bool = False  # continuous data whose bounds the model computes
    obstacle: str | None = None  # why a discrete latent cannot be summed out
    series: Series | None = None
    width: int = 1  # the numbers in each observation, such as the pixels of an image
    improper: bool = False  # a latent whose prior is flat, or otherwise cannot be drawn from
    censored: bool = False
    inflated: bool = False  # data with extra zeros
    probabilities: bool = False  # data whose distribution takes some, which NumPyro would clamp


class Batching(NamedTuple):
    """A plate that subsamples."""

    name: str
    size: int
    batch_size: int


class ParamSite(NamedTuple):
    name: str
    treedef: Any
    shapes: tuple[Shape, ...]  # of its leaves, in unconstrained space
    constrained_shapes: tuple[Shape, ...]
    nuisance: bool  # Fourier coefficients and network weights, which get no standard error
    module: bool
    newton: bool = False  # it takes Newton steps, and is recorded in the trace

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class Sites:
    """The sites of a model, for arguments of one shape."""

    samples: tuple[Site, ...]
    params: tuple[ParamSite, ...]
    batching: Batching | None
    whole: bool = True  # False for a model that is handed its batches, and runs on no more
    leaves: tuple[str, ...] = ()  # missing discrete data that nothing reads, and so sum to one
    # The full name of each site in a scan or cond, where handlers outside have not yet renamed it.
    aliases: tuple[tuple[tuple[int, str], str], ...] = ()

    def of_kind(self, kind: str) -> tuple[Site, ...]:
        return tuple(site for site in self.samples if site.kind == kind)

    def sampled(self, name: str) -> str:
        """The sample site behind a name that ``obs_mask`` or a non-centred form has taken."""
        names = [site.name for site in self.samples]
        return next((name + x for x in ("", "_observed", "_decentered") if name + x in names), name)

    @property
    def has_series(self) -> bool:
        return any(site.series for site in self.samples)

    @cached_property
    def latents(self) -> tuple[Site, ...]:
        return self.of_kind("latent")

    @cached_property
    def discrete(self) -> tuple[Site, ...]:
        return self.of_kind("discrete")

    @cached_property
    def size(self) -> int:
        """About how many numbers one evaluation on all the data touches."""
        return max(1, sum(math.prod(site.shape + site.event) * site.width for site in self.samples))
