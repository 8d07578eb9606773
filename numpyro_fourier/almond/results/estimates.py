"""The constrained entries of the params, with their names, errors and intervals."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special

from numpyro_fourier.almond.model.params import Entries, ParamSpace
from numpyro_fourier.almond.model.sites import Params
from numpyro_fourier.almond.optim.analysis import Analysis
from numpyro_fourier.almond.results.labels import Labels

_GENERIC = 0.3  # an unconstrained value at which no slope vanishes by chance
_ROUNDED = 1e-6  # of the largest slope in the same coordinate
_MAX_CURVED = 512  # intervals that are followed along the params' own scales
_LOST_SHARE = 0.1  # as for a param that is called singular
_STOPS = 8  # along an interval, enough to see any turn that would move an end much


def entries_of(analysis: Analysis, theta: np.ndarray, labels: Labels) -> Entries:
    space, directions = analysis.marginal.joint.programs.space, analysis.directions
    columns, values = directions.basis.T[: directions.reported], space.entries(theta[None])[0][0]
    by_site, names = space.unravel(np.arange(len(values)), True), []
    sites: list[str] = []
    places: list[int] = []
    for site in sorted(site for site in space.sites if not site.nuisance):
        for path, leaf in jax.tree_util.tree_leaves_with_path(by_site[site.name]):
            names += labels.element_names(site.name + jax.tree_util.keystr(path), leaf.shape)
            sites, places = sites + [site.name] * leaf.size, places + list(leaf.ravel())
    order = np.array(places, int)
    jacobian, generic = (
        space.entries(x, columns)[1].T[order] for x in (theta, 0 * theta + _GENERIC)
    )
    # The diagonal of a correlation matrix is fixed only up to rounding.
    reads = abs(generic) > _ROUNDED * abs(generic).max(0, initial=0.0)
    return Entries(names, np.array(sites), order, values[order], jacobian, reads)


def as_params(space: ParamSpace, entries: Entries, values: np.ndarray) -> Params:
    """One value for each entry, in the shape of the params, with None for a nuisance."""
    flat = np.zeros(len(space.marks(bool, constrained=True)))
    flat[entries.places] = values
    found = space.unravel(flat, constrained=True)
    return {site.name: None if site.nuisance else found[site.name] for site in sorted(space.sites)}


def shaped_like(flat: np.ndarray, rows: Any) -> Any:
    """The numbers in the form of one row of a pytree. A list of like values becomes an array."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(rows)
    parts = np.split(flat, np.cumsum([x[0].size for x in leaves])[:-1])
    found = treedef.unflatten(
        x.reshape(y.shape[1:])[()] for x, y in zip(parts, leaves, strict=True)
    )

    def is_regular(x: Any) -> bool:
        if type(x) not in (list, tuple):
            return isinstance(x, np.ndarray | np.number)
        return all(map(is_regular, x)) and len({np.shape(y) for y in x}) == 1

    return np.asarray(found)[()] if is_regular(found) else found


def is_lost(flat: np.ndarray, firm: np.ndarray) -> np.ndarray:
    """From slopes by direction: whether the singular ones could well add to a value's variance."""
    return (flat**2).sum(0) > _LOST_SHARE * (firm**2).sum(0)


def normal_quantile(prob: float) -> float:
    if not 0 < prob < 1:
        raise ValueError(f"`prob` is {prob!r}. Give a probability between 0 and 1, such as 0.95.")
    return float(special.ndtri(0.5 + prob / 2))


def intervals(
    fn: Callable[[np.ndarray], np.ndarray],
    values: np.ndarray,
    jacobian: np.ndarray,
    covariance: np.ndarray,
    prob: float,
    constrained: bool = False,
) -> np.ndarray:
    """Wald intervals for ``fn``, which maps rows of steps in the coordinates to rows of values.

    Each end is the value at the params that are likeliest for it. So a scale's interval is formed
    on the log scale, and so is that of any monotone function of a scale. A value that turns back
    on the way there gets the plain, symmetric interval, or if it is ``constrained``, the range that
    it covers on the way.
    """
    towards, reach = jacobian @ covariance, normal_quantile(prob) * np.array([[-1.0], [1.0]])
    errors = np.sqrt((towards * jacobian).sum(1))
    plain = values + reach * errors
    if not 0 < len(values) <= _MAX_CURVED:
        return plain.T
    whole = np.nan_to_num(reach[1] * towards / errors[:, None], posinf=0, neginf=0)
    path = np.array([fn(share * whole).diagonal() for share in np.linspace(-1, 1, _STOPS)])
    rises = (path[:-1] <= path[1:]).all(0) & (path[0] < values) & (values < path[-1])
    if constrained:
        plain = np.array([np.minimum(path.min(0), values), np.maximum(path.max(0), values)])
    return np.where(rises, path[[0, -1]], plain).T
