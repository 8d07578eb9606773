"""Metropolis-corrected chains at fixed params, on the host and on the whole data."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from scipy import special

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.mcmc import curvature, positions
from numpyro_fourier.almond.mcmc.chains import POOR_FIT, Tuning, adapt, learn, new_tuning, sweep
from numpyro_fourier.almond.mcmc.kernels import MALA
from numpyro_fourier.almond.mcmc.preconditioners import Gaussian, gaussian, has_matrix

Rng = np.random.Generator

_FIRST_SWEEPS, _SWEEPS_AFTER_A_MOVE = 14, 3
_RHAT_DRAWS, _RHAT_NUMBERS = 20, 2**24
_FEW_DRAWS, _CLEARLY_MIXED = 8, 1.2  # fewer draws raise R-hat, so one this low needs no more
_SLIGHT = 1.0  # squared widths, summed over all latents: a shift that one sweep makes up for
_LONGEST_THINNING, _WARM_UP_WORK = 16, 1e9  # at which chains that still disagree are given up
_WELL_FITTED = 0.7  # an acceptance rate at which a large unit needs no new Hessian
_APART = 30  # widths, more than heavy tails would explain
_FALSE_ALARM = 1e-3  # the chance that independent draws pass the limit on R-hat, in any latent
_YOUNG = 5  # visits, so few that a step size adapts quickly again


class Chains(NamedTuple):
    """Whatever kernel the fit used, these are MALA chains. They do not adapt while they draw."""

    joint: Joint
    theta: np.ndarray
    position: np.ndarray
    tuning: Tuning

    @property
    def gaussian(self) -> Gaussian:
        return gaussian(self.joint.structure, self.tuning.factor)

    @property
    def weights(self) -> np.ndarray:
        return self.joint.weights(self.theta, self.position)

    def copies(self, count: int) -> "Chains":
        return self._replace(position=self.position[np.arange(count) % len(self.position)])


def is_poorly_fitted(chains: Chains) -> bool:
    """Whether a large unit is far from its Gaussian, so that moves of single sites do the work."""
    return bool(chains.joint.structure.nodes and np.exp(chains.tuning.log_step.min()) < POOR_FIT)


def has_narrow_modes(chains: Chains) -> bool:
    """Whether the chains of some small unit lie far apart, beside the width of a mode."""
    joint, tuning = chains.joint, chains.tuning
    if joint.structure.pattern is not None or not joint.can_jump:
        return False
    variance = tuning.factor**2 if tuning.factor.ndim == 2 else (tuning.factor**2).sum(-1)
    return bool((tuning.spread > _APART**2 * variance).any())


def _num_moves(chains: Chains) -> int:
    dim, structure, tuning = chains.joint.packing.dim, chains.joint.structure, chains.tuning
    if structure.pattern is not None and has_matrix(structure):
        return 1 if tuning.log_step.min() > 0 else 3  # nearly a quarter turn, which draws afresh
    return math.ceil(3 * dim ** (1 / 3 if has_matrix(structure) else 1 / 2))


def swept(chains: Chains, rng: Rng) -> tuple[Chains, np.ndarray]:
    """The chains one draw later, and the acceptance rate of each chain and unit."""
    joint, theta, z, tuning = chains
    if not z.size:
        return chains, np.ones((len(z), 1))
    found = sweep(joint, MALA(), theta, z, rng, tuning, np.exp(tuning.log_step), _num_moves(chains))
    return chains._replace(position=found.position), found.acceptance


def draws(chains: Chains, rng: Rng) -> Iterator[tuple[Chains, np.ndarray]]:
    while True:
        chains, acceptance = swept(chains, rng)
        yield chains, acceptance


def _tuned(chains: Chains, rng: Rng, sweeps: int) -> Chains:
    joint, theta, structure = chains.joint, chains.theta, chains.joint.structure
    acceptance = np.zeros((1, 1))
    for k in range(sweeps if chains.position.size else 0):
        z, tuning = chains.position, chains.tuning
        fitted = structure.pattern is not None and acceptance.mean() > _WELL_FITTED
        if k in (0, 2, 6, 14, 30) and not fitted:
            here = joint.evaluate(theta, z)
            hessian = curvature.measure(joint, theta, z, np.zeros((0, 0)), here.weights[0])
            tuning = learn(structure, tuning, hessian, z, here.grad_z, np.array(0.5 if k else 1.0))
        chains, acceptance = swept(chains._replace(tuning=tuning), rng)
        chains = chains._replace(tuning=adapt(structure, tuning, acceptance.mean(0)))
    return chains


def adapted(chains: Chains, rng: Rng, sweeps: int) -> Chains:
    """With step sizes tuned, where the preconditioner is known already."""
    for _ in range(sweeps if chains.position.size else 0):
        chains, acceptance = swept(chains, rng)
        tuning = adapt(chains.joint.structure, chains.tuning, acceptance.mean(0))
        chains = chains._replace(tuning=tuning)
    return chains


def started(joint: Joint, theta: np.ndarray, z: np.ndarray, rng: Rng) -> Chains:
    """Chains from positions that may be far out, tuned from nothing."""
    z = positions.approach(joint, theta, z, rng)
    chains = Chains(joint, theta, z, new_tuning(joint.structure, 0))
    return _tuned(chains, rng, _FIRST_SWEEPS * (1 if has_matrix(joint.structure) else 10))


def _is_slight(chains: Chains, theta: np.ndarray) -> bool:
    """Whether these other params leave the posterior of small units nearly where it is."""
    joint, z = chains.joint, curvature.chains_needed(chains.joint, chains.position)
    if joint.structure.pattern or not joint.structure.smooth or (theta == chains.theta).all():
        return False
    rows = np.repeat([theta, chains.theta], len(z), 0)
    change = np.subtract(*np.split(joint.evaluate(rows, np.concatenate([z, z])).grad_z, 2))
    return bool((chains.gaussian.solve(change) * change).sum() < _SLIGHT * len(z))


def moved(chains: Chains, theta: np.ndarray, rng: Rng) -> Chains:
    """The chains after following the params somewhere else, or after parting from their copies."""
    joint, _, z, tuning = chains
    if not (slight := _is_slight(chains, theta)):
        z = positions.approach(joint, theta, z, rng, chains.gaussian)
    tuning = tuning._replace(visits=np.minimum(tuning.visits, _YOUNG), cross=tuning.cross[..., :0])
    return _tuned(Chains(joint, theta, z, tuning), rng, 1 if slight else _SWEEPS_AFTER_A_MOVE)


class Mixing(NamedTuple):
    rhat: float  # the largest of any latent
    complaint: str | None
    median: float = math.nan


class Watch:
    """Keeps draws for R-hat, thinned evenly if all of them would fill memory."""

    def __init__(self, chains: Chains, count: int) -> None:
        room = max(8, _RHAT_NUMBERS // max(1, chains.position.size))
        self.joint, self.every, self.seen = chains.joint, -(-count // room), 0
        self.kept: list[np.ndarray] = []

    def add(self, z: np.ndarray) -> None:
        if self.seen % self.every == 0:
            self.kept.append(z)
        self.seen += 1

    def mixing(self) -> Mixing:
        if len(self.kept) < 4 or not self.kept[0].size:
            return Mixing(math.nan, None)
        z = np.stack(self.kept, 1)
        rhat = split_gelman_rubin(z - z[:1, :1])
        rhat = np.where(np.isnan(rhat), 1.0, rhat)  # a latent too narrow to move in this precision
        # Few draws raise R-hat by chance, and the more so the more latents there are.
        limit = 1.1 + (8 + math.log(rhat.size)) / z.shape[1]
        halves, length = 2 * len(z), z.shape[1] // 2
        ratio = special.fdtri(halves - 1, halves * (length - 1), 1 - _FALSE_ALARM / rhat.size)
        limit = max(limit, math.sqrt(1 + ratio / length))  # which independent draws would reach
        if (worst := float(rhat.max())) < limit:
            return Mixing(worst, None, float(np.median(rhat)))
        name = max(self.joint.packing.unpack(rhat[None]).items(), key=lambda x: x[1].max())[0]
        return Mixing(
            worst,
            f"The chains of '{name}' are stuck apart (split R-hat {worst:.3g}, against a limit of "
            f"{limit:.3g}). Its posterior may have several modes or a funnel: try the other of "
            "its centred and non-centred forms, or remove the symmetry.",
            float(np.median(rhat)),
        )


def mixed(chains: Chains, rng: Rng, patient: bool = True) -> tuple[Chains, Mixing]:
    """Run the chains until they agree, or until it is clear that they will not soon."""
    thinning, cost = 1, chains.joint.cost * len(chains.position) * (_num_moves(chains) + 3)
    while True:
        watch = Watch(chains, _RHAT_DRAWS)
        for _ in range(_RHAT_DRAWS):
            for _ in range(thinning):
                chains = swept(chains, rng)[0]
            watch.add(chains.position)
            if watch.seen == _FEW_DRAWS and watch.mixing().rhat < _CLEARLY_MIXED:
                break
        mixing, thinning = watch.mixing(), 4 * thinning
        spent = thinning > _LONGEST_THINNING or thinning * _RHAT_DRAWS * cost > _WARM_UP_WORK
        if spent or not (patient and mixing.complaint):
            return chains, mixing
        chains = _tuned(chains, rng, _FIRST_SWEEPS)
