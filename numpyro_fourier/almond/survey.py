"""Survey a model on its data: its units, their layout, and where their chains start."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_fourier.almond import checks
from numpyro_fourier.almond.arguments import Call
from numpyro_fourier.almond.layout import (
    INDEXED,
    WHOLE,
    Block,
    Layout,
    Structure,
    assign_slots,
    axis_index,
    unit_axis,
)
from numpyro_fourier.almond.probe import NONE, Arrays, Prober, find_units, find_unread, log_probs
from numpyro_fourier.almond.sites import Outline, Params, Refused
from numpyro_fourier.almond.weights import check_counts


class Survey:
    """The findings for one model, one data set and one value of the params, on the host."""

    def __init__(self, call: Call, outline: Outline, constraints: Params, theta: Params) -> None:
        self.prober = Prober(call, outline, constraints, theta)
        self.outline = outline
        self.slots: Arrays = {}
        self.term_units = {site.name: np.full(site.shape, NONE) for site in outline.sites}
        self.num_units, self.dim = 0, 1
        reversible = _is_reversible(self.prober)
        checks.check_deterministic(self.prober)
        if not outline.latents:
            self.layout = Layout(Structure(0, 1, (), (), True, reversible), {}, {}, None)
            return
        checks.check_supports(self.prober)
        units, self.term_units, self.num_units = find_units(self.prober)
        self._place(units)
        if self.num_units * self.dim > max(8 * sum(x.size for x in self.slots.values()), 2**16):
            # One huge unit among tiny ones would fill memory with padding.
            units = {name: np.zeros_like(unit) for name, unit in units.items()}
            self.term_units = {n: np.minimum(unit, 0) for n, unit in self.term_units.items()}
            self.num_units = 1
            self._place(units)
        if outline.batching:
            self._tie_to_rows(units)
        self.layout = self._layout(units, reversible)

    def _place(self, units: Arrays) -> None:
        spread = {
            s.name: np.broadcast_to(
                units[s.name].reshape(s.shape + (1,) * len(s.event)), s.shape + s.event
            )
            for s in self.outline.latents
        }
        self.slots, self.dim = assign_slots(spread, self.num_units)

    def _tie_to_rows(self, units: Arrays) -> None:
        assert self.outline.batching
        plate = self.outline.batching.name
        for site in self.outline.sites:
            axis = dict(site.plates).get(plate)
            found = units.get(site.name, self.term_units[site.name])
            row = np.full(site.shape, NONE) if axis is None else axis_index(site.shape, axis)
            if ((found != row) & (found != NONE)).any():
                raise Refused(
                    f"Site '{site.name}' ties together rows of plate '{plate}', so they cannot be "
                    "subsampled. Drop subsample_size, or make each row read only its own latents."
                )
            self.term_units[site.name] = row
        checks.check_batches(self.prober)

    def _layout(self, units: Arrays, reversible: bool) -> Layout:
        axes = {name: unit_axis(unit, self.num_units) for name, unit in units.items()}
        indexed = INDEXED in axes.values()
        blocks = tuple(
            Block(name, slots.shape, INDEXED if indexed else axes[name])
            for name, slots in self.slots.items()
        )
        terms = {}
        for name, unit in self.term_units.items():
            if (unit >= 0).any():
                terms[name] = WHOLE if self.num_units == 1 else unit_axis(unit, self.num_units)
                if (axis := terms[name]) != INDEXED:
                    whole = np.zeros_like(unit)
                    self.term_units[name] = (
                        whole if isinstance(axis, str) else axis_index(unit.shape, axis)
                    )
        spare = np.ones(self.num_units * self.dim, bool)
        unread = find_unread(self.prober, reversible)
        for name, slots in self.slots.items():
            spare[slots] = False
            if name in unread:
                spare[slots[unread[name]]] = True
        return Layout(
            Structure(
                self.num_units, self.dim, blocks, tuple(terms.items()), self._smooth(), reversible
            ),
            {name: jnp.asarray(slots) for name, slots in self.slots.items() if indexed},
            {
                name: jnp.asarray(self.term_units[name] % (self.num_units + 1))
                for name, axis in terms.items()
                if axis == INDEXED
            },
            jnp.asarray(spare.reshape(-1, self.dim)) if spare.any() else None,
        )

    def pack(self, latents: Arrays) -> np.ndarray:
        z = self.prober.rng.standard_normal(self.num_units * self.dim)
        for name, slots in self.slots.items():
            z[slots] = latents[name]
        return z.reshape(self.num_units, self.dim)

    def unpack(self, z: np.ndarray) -> Arrays:
        return {name: z.reshape(-1)[slots] for name, slots in self.slots.items()}

    def _sum(self, name: str, values: np.ndarray) -> np.ndarray:
        unit = self.term_units[name].reshape(-1) + 1
        return np.bincount(unit, values.reshape(-1), self.num_units + 1)[1:]

    def _along(self, z: np.ndarray, dz: np.ndarray, theta: Params | None = None) -> np.ndarray:
        """Each unit's log density and its slope along ``dz``, stacked."""
        theta = self.prober.theta if theta is None else theta
        found = self.prober.terms(theta, self.unpack(z), self.unpack(dz))
        return np.array([sum(self._sum(n, x) for n, x in part.items()) for part in found])

    @np.errstate(invalid="ignore", over="ignore")
    def _smooth(self) -> bool:
        """Whether no unit's density jumps or vanishes between draws from the prior.

        Bisection follows the half in which the slopes explain less of the change. A smooth
        density leaves nothing unexplained in the end, whereas a jump keeps its size.
        """
        prober = self.prober
        # A jump may start with a size of zero, so other params are tried too.
        thetas = [theta for theta, _, _ in prober.points()]
        for k in range(max(2, min(12, 2000 // self.num_units))):
            theta = thetas[k % len(thetas)]
            start = self.pack(prober.draw(theta))
            line = self.pack(prober.draw(theta)) - start
            low, high = (self._along(z, line, theta) for z in (start, start + line))
            at, width = np.zeros((self.num_units, 1)), 1.0
            for _ in range(16):
                width /= 2
                middle = self._along(start + (at + width) * line, line, theta)
                # Away from the given params, that is more likely an overflow than an edge.
                if theta is prober.theta and not np.isfinite([low, middle, high]).all():
                    return False
                upper = _unexplained(middle, high, width) > _unexplained(low, middle, width)
                at += upper[:, None] * width
                low, high = np.where(upper, [middle, high], [low, middle])
                size = _unexplained(low, high, width)
                # Halving cannot turn so little into a jump, and each costs a pass over the data.
                if width <= 1 / 16 and (size < 0.005).all():
                    break
            jumps = np.isfinite(size) & (
                size > 0.05 + 1e-4 * np.abs(low[0]) + width * np.abs(low[1])
            )
            if jumps.any():
                ends = [start + (at + offset) * line for offset in (0, width)]
                self._check_jumps_stay(theta, ends, np.where(jumps, size, 0.0))
                return False
        return True

    def _check_jumps_stay(self, theta: Params, ends: list[np.ndarray], size: np.ndarray) -> None:
        """Refuse a jump that leaves its bracket when the params move: no gradient sees that."""

        def gaps(theta: Params) -> dict[str, np.ndarray]:
            low, high = (self.prober.terms(theta, self.unpack(z))[0] for z in ends)
            return {name: np.abs(self._sum(name, high[name] - low[name])) for name in low}

        before, after = gaps(theta), gaps(self.prober.nudged(theta, 0.002))
        for name, gap in before.items():
            if ((size > 0) & (gap > size / 2) & (after[name] < gap / 20)).any():
                raise Refused(
                    f"The density of site '{name}' jumps at a value of the latents that moves with "
                    "the params, and no gradient sees that. Let the threshold apply to a latent "
                    "alone (the centred form), or smooth it with a sigmoid."
                )

    def num_chains(self, allow_for_weights: bool = True) -> int:
        """The default. Small problems need more chains for one precision, and can afford them."""
        size = sum(math.prod(site.shape + site.event) for site in self.outline.sites)
        count = 16 if size <= 1000 else 8 if size <= 10_000 else 4
        counted = [site.name for site in self.outline.latents if site.weighted]
        if counted and allow_for_weights:
            # Chains that stand for k units have k times their noise.
            weights = checks.details(self.prober, self.prober.noise())[1]
            counts = np.hstack([weights[name].ravel() for name in counted]).astype(float)
            check_counts(counts)
            wanted = count * np.sum(counts**2) / np.sum(counts)
            count = max(count, int(min(wanted, 512, 50_000 / size)))
        return count

    def start(
        self, seed: np.ndarray, num_chains: int, drawn: list[Arrays] | None = None
    ) -> np.ndarray:
        """Starting points, of shape (chains, units, dim): for each unit, the best of a few draws.

        ``drawn`` gives points for the first chains, kept wherever their density is finite.
        """
        if num_chains > max(32, len(drawn or ())):  # copies part ways at their first move
            distinct = self.start(seed, max(32, len(drawn or ())), drawn)
            return distinct[np.arange(num_chains) % len(distinct)]
        prober, theta = self.prober, self.prober.theta
        prober.rng = np.random.default_rng(seed)
        chains = np.zeros((num_chains, self.num_units, self.dim), prober.dtype)
        best = np.full(chains.shape[:2], -np.inf)
        handicap = 20 * sum(x.size for x in self.term_units.values()) / max(self.num_units, 1)
        fresh = np.arange(num_chains) >= len(drawn or ())
        for attempt in range(max(4, min(100, 2**24 // chains.size)) if self.num_units else 0):
            for chain in np.flatnonzero((fresh & (attempt < 4)) | np.isinf(best).any(1)):
                if drawn and not (attempt or fresh[chain]):
                    z = self.pack(drawn[chain])
                else:
                    # A vague prior's draws are absurd, and a standard normal's ignore the units.
                    z = self.pack(prober.noise() if attempt % 4 == 3 else prober.draw(theta))
                # The density favours the prior's mode, so a standard normal must win by far.
                value = self._along(z, z)[0] - (attempt % 4 == 3) * handicap
                better = np.isfinite(value) & (value > best[chain])
                chains[chain] = np.where((better | (attempt == 0))[:, None], z, chains[chain])
                best[chain, better] = value[better]
            if attempt == 0:
                checks.check_missing(prober, self.unpack(chains[0]))
            if attempt >= 3 and np.isfinite(best).any(0).all():
                break
        # A chain that found no footing for a unit borrows another's.
        fallback = np.take_along_axis(chains, best.argmax(0)[None, :, None], 0)
        chains = np.where(np.isinf(best)[..., None], fallback, chains)
        checks.check_start(prober, self.unpack(chains[0]), self.term_units, self.layout)
        return chains


def _unexplained(low: np.ndarray, high: np.ndarray, width: float) -> np.ndarray:
    return np.abs(high[0] - low[0] - width * (low[1] + high[1]) / 2)


def _is_reversible(prober: Prober) -> bool:
    key = ("reversible", prober.call.signature)
    cache, outline = prober.call.model.cache, prober.outline
    if key not in cache:

        def total(theta: Params, z: Params, call: Call) -> jax.Array:
            terms = log_probs(call, prober.constraints, theta, z, outline)
            return sum(map(jnp.sum, terms.values()), jnp.zeros(()))

        latents = {
            s.name: jax.ShapeDtypeStruct(s.shape + s.event, prober.dtype) for s in outline.latents
        }
        try:
            jax.eval_shape(jax.grad(total, (0, 1)), prober.theta, latents, prober.call)
            cache[key] = True
        except ValueError as error:
            if "Reverse-mode differentiation" not in str(error):
                raise
            cache[key] = False
    return cache[key]
