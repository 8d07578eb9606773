"""All that is found out about a model on its data: its units, their Hessians, and any jumps."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import numpy as np

from numpyro_fourier.almond.backend import Array, epsilon
from numpyro_fourier.almond.model import checks, saturation
from numpyro_fourier.almond.model.crossed import Component, Nodes, Pair, components, pairs
from numpyro_fourier.almond.model.packing import NONE, Packing, assign_slots, axis_index
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.sites import Params, Refused
from numpyro_fourier.almond.model.sparsity import (
    Pattern,
    TooDense,
    diagonal_pattern,
    find_pattern,
    known_pattern,
)
from numpyro_fourier.almond.model.units import Units, find_units, find_unread

SMALL_UNIT = 24  # dimensions up to which a unit has a dense matrix, and its draws can estimate it
BLIND_DIM = 10  # dimensions above which no proposal that ignores the gradient is accepted
_MAX_PADDING = 8  # slots for each latent, beyond which all units are packed as one
_LEAST_JUMP = 0.05  # nats; a smaller one biases nothing that is reported
_HALVINGS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structure:
    packing: Packing
    smooth: bool = field(metadata={"static": True})  # so that the latents' gradient has mean zero
    hidden: Params  # as in `Programs`
    pattern: Pattern | None = None  # of the Hessian, for large units
    nodes: tuple[Nodes, ...] = ()  # within large units

    @cached_property
    def components(self) -> list[Component]:
        """On the host, if every latent is in a node, and their pairs are few."""
        found = components(self.nodes) if len(self.nodes) == len(self.packing.placements) else []
        return found if len(found) <= BLIND_DIM else []

    @cached_property
    def entries(self) -> list[tuple[Pair, np.ndarray]]:
        """Each pair with its places in the pattern, on both sides of the diagonal."""
        assert self.pattern is not None
        size = np.int64(len(self.pattern.order))
        keys, found = self.pattern.rows * size + self.pattern.columns, []
        for pair in pairs(self.components):
            wanted = np.array([pair.rows * size + pair.columns, pair.columns * size + pair.rows])
            places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            # A pattern that was probed leaves out the entries that are zero.
            places = np.where(keys[places] == wanted, places, len(keys))
            found.append((pair, places[: 1 + (pair.first != pair.second)]))
        return found

    @property
    def hubs(self) -> list[Array]:
        """The slots of each site that has few elements, on which many others may hang."""
        most = BLIND_DIM * self.packing.num_units
        return [slots for slots in self.packing.all_slots().values() if slots.size <= most]

    @property
    def followers(self) -> list[Nodes]:
        """The sites of many nodes, if there are hubs."""
        many = [x for x in self.nodes if len(x.units) > BLIND_DIM * self.packing.num_units]
        return many if many and self.hubs else []


def pack_units(probe: Probe) -> tuple[Packing, Params, Units | None]:
    """The packing, the elements that nothing reads, and the units behind them."""
    sites = probe.sites
    if not sites.latents:
        return Packing(0, 1, (), (), {}, {}, None), {}, None
    units = find_units(probe)

    def place(units: Units) -> tuple[Params, int]:
        spread = {}
        for site in sites.latents:
            unit = units.latents[site.name].reshape(site.shape + (1,) * len(site.event))
            spread[site.name] = np.broadcast_to(unit, site.shape + site.event)
        return assign_slots(spread, units.num_units)

    slots, dim = place(units)
    if units.num_units * dim > max(_MAX_PADDING * sum(x.size for x in slots.values()), 2**16):
        latents, terms = ({n: np.minimum(unit, 0) for n, unit in x.items()} for x in units[:2])
        units = Units(latents, terms, 1, units.nodes)
        slots, dim = place(units)
    if sites.batching:
        units = units._replace(terms=_tied_to_rows(probe, units))
        checks.check_batches(probe)
    unread, spare = find_unread(probe), np.ones(units.num_units * dim, bool)
    for name, places in slots.items():
        spare[places] = False
        if name in unread:
            spare[places[unread[name]]] = True
    packing = Packing.of(units.num_units, dim, slots, units.terms, spare.reshape(-1, dim))
    return packing, unread, units


def find_structure(probe: Probe) -> Structure:
    checks.check_deterministic(probe)
    checks.check_supports(probe)
    packing, hidden, units = pack_units(probe)
    checks.check_weights(probe, units)
    if units is None:
        return Structure(packing, True, hidden)
    smooth = _is_smooth(probe, packing)
    if packing.dim <= SMALL_UNIT or probe.sites.batching:
        return Structure(packing, smooth, hidden)
    found = Structure(packing, smooth, hidden, None, _nodes(packing, units))
    return replace(found, pattern=_pattern(probe, found))


def _tied_to_rows(probe: Probe, units: Units) -> Params:
    assert probe.sites.batching
    plate, rows = probe.sites.batching.name, {}
    for site in probe.sites.samples:
        axis = dict(site.plates).get(plate)
        found = units.latents.get(site.name, units.terms[site.name])
        rows[site.name] = (
            np.full(site.shape, NONE) if axis is None else axis_index(site.shape, axis)
        )
        if np.any((found != rows[site.name]) & (found != NONE)):
            raise Refused(
                f"Site '{site.name}' ties together rows of plate '{plate}', so they cannot be "
                "subsampled. Drop subsample_size, or make each row read only its own latents."
            )
    return rows


def _pattern(probe: Probe, structure: Structure) -> Pattern:
    packing = structure.packing
    shape = (packing.num_units, packing.dim)
    site_of = np.zeros(shape[0] * shape[1], int)
    for k, slots in enumerate(packing.all_slots().values()):
        site_of[slots] = k + 1
    theta, z, _ = probe.points[1]
    z = {name: x[0] for name, x in z.items()}

    def products(directions: np.ndarray) -> np.ndarray:
        dz = directions.reshape(-1, *shape)
        found = probe.programs.products(theta, z, packing.unpack(dz))
        return packing.pack(found, np.zeros_like(dz)).reshape(len(dz), -1)

    try:
        if parts := structure.components:
            rows, columns = (
                np.concatenate(x) for x in zip(*(x[-2:] for x in pairs(parts)), strict=True)
            )
            return known_pattern(
                rows, columns, len(site_of), max((x.slots for x in parts), key=len)
            )
        return find_pattern(products, site_of)
    except TooDense:
        return diagonal_pattern(len(site_of))


def _nodes(packing: Packing, units: Units) -> tuple[Nodes, ...]:
    found = []
    for name, slots in packing.all_slots().items():
        own, read = units.nodes[name]
        count = int(own.max()) + 1
        if slots.size <= BLIND_DIM * count:
            of_slot, of_node = np.full(packing.num_units * packing.dim, count), np.zeros(count, int)
            of_slot[slots] = own.reshape(own.shape + (1,) * (slots.ndim - own.ndim))
            of_node[own] = units.latents[name]
            terms = {n: x.ravel() % (count + 1) for n, x in read.items() if (x >= 0).any()}
            found.append(Nodes(of_slot.reshape(-1, packing.dim), terms, of_node))
    return tuple(found)


def _is_smooth(probe: Probe, packing: Packing) -> bool:
    """Whether no unit's density jumps or vanishes between draws from the prior.

    Bisection follows the half in which the derivatives explain less of the change. A smooth density
    leaves nothing unexplained in the end, whereas a jump keeps its size.
    """
    # Each unit is a trial of its own, so the fewer the units, the more lines are followed.
    count = int(np.clip(min(2000 // packing.num_units, 2**16 // probe.sites.size), 2, 12))
    theta = np.array([probe.points[k % len(probe.points)].theta for k in range(count)])
    if probe.sites.has_series:  # whose valleys, at random coefficients, are as narrow as jumps
        shapes = probe.programs.space.marks(lambda site: site.nuisance and not site.module)
        theta = np.where(shapes, probe.theta, theta)
    given = np.arange(count) % len(probe.points) == 0
    like = np.zeros((count, packing.num_units, packing.dim))
    start, end = (packing.pack(probe.draw(theta, count), like) for _ in range(2))
    line = end - start

    def along(at: np.ndarray) -> np.ndarray:
        z, dz = packing.unpack(start + at[..., None] * line), packing.unpack(line)
        parts = saturation.levelled(probe.sites, *probe.tangents(theta, z, dz, count))
        return np.array([packing.by_unit(part) for part in parts])

    def unexplained(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.abs(high[0] - low[0] - width * (low[1] + high[1]) / 2)

    at, width = np.zeros(like.shape[:2]), 1.0
    low, high = along(at), along(at + 1)
    for _ in range(_HALVINGS):
        width /= 2
        middle = along(at + width)
        # Away from the given params, that is more likely an overflow than an edge.
        if not np.isfinite(np.array([low, middle, high])[:, :, given]).all():
            return False
        upper = unexplained(middle, high) > unexplained(low, middle)
        at = at + upper * width
        low, high = np.where(upper, [middle, high], [low, middle])
        size = unexplained(low, high)
        # Halving cannot turn so little into a jump, and each costs a pass over the data.
        if width <= 1 / 16 and not (size > _LEAST_JUMP / 10).any():
            return True
    # A value is rounded as its largest part is, for which its gradient and its own size vouch.
    rounding = 1e3 * epsilon() * np.abs(low).sum(0) + width * np.abs(low[1])
    jumps = np.where(size > _LEAST_JUMP + rounding, np.nan_to_num(size, posinf=0), 0.0)
    for row in np.flatnonzero(jumps.any(1))[:1]:
        ends = start[row] + (at[row] + np.array([[0], [width]]))[..., None] * line[row]
        checks.check_jumps_stay(probe, packing, theta[row], ends, jumps[row])
    return not jumps.any()
