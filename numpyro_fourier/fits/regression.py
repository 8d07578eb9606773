"""The coefficients of a prior's covariates, fitted in turn with its shape.

The model is u = X b + exp(W g) e. The fit works with e' = (e + mean(X) b) exp(mean(W) g), whose
location and scale barely move with b and g, so that users need not centre their covariates.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from numpyro_fourier.fits.bases import Frame
from numpyro_fourier.fits.design import Design, are_constant
from numpyro_fourier.fits.layout import locate
from numpyro_fourier.fits.marginals import build_kernel, mesh_nodes, null_rows, posterior_on_nodes
from numpyro_fourier.fits.model import Expansion, Model
from numpyro_fourier.fits.optimum import Optimum, log_prior, nominal_precision
from numpyro_fourier.fits.quadrature import refine_mesh
from numpyro_fourier.fits.rows import Rows
from numpyro_fourier.fits.selection import polish

# Weak normal priors keep a coefficient finite where the data do not. These are their widths for
# a covariate's standard deviation: in spreads of the rows' own estimates, and in log scale.
_MEAN_WIDTH, _SCALE_WIDTH = 10.0, 2.0
# A step that promises fewer nats than this is under a tenth of a standard error.
_SETTLED = 0.004
# Quadrature cannot always confirm a gain below this, so failing to is no failure to converge.
_NEGLIGIBLE = 0.2
# No step changes a row's log scale by more than this, since the scores are then no guide.
_MAX_STRETCH = 1.5
_MAX_STEPS, _MAX_HALVINGS = 50, 5
# exp of this still leaves the prior's tails within the range of the links.
_MAX_LOG_SCALE = 150.0


@np.errstate(over="ignore")
def place(
    rows: Rows, design: Design, coefs: np.ndarray, offset: float = 0.0, log_scale: float = 0.0
) -> Rows:
    """Give each row its shift, scale and point mass: for e, or given the centres, for e'."""
    (x, w), (b, g) = design.split(rows.design), design.split(coefs)
    point = x @ b + (np.exp(w @ g) * rows.point_mass_at if rows.point_mass_at else 0.0)
    scale = np.exp(w @ g - log_scale)
    return replace(rows, placement=np.column_stack([x @ b - scale * offset, scale, point]))


@dataclass(frozen=True)
class Regression:
    """The coefficients b and g, joined, with the covariates' means and the coefficients' prior.

    Under that prior they are ``start + root @ z``, where z is standard normal.
    """

    design: Design
    coefs: np.ndarray
    means: np.ndarray
    start: np.ndarray
    root: np.ndarray

    def place(self, rows: Rows) -> Rows:
        """Give each row its shift, scale and point mass, for e'."""
        return place(rows, self.design, self.coefs, *self._centres())

    def _centres(self) -> tuple[float, float]:
        offset, log_scale = (part.sum() for part in self.design.split(self.means * self.coefs))
        return offset, log_scale

    def uncentred(self, fits: list[Optimum], edges: np.ndarray) -> tuple[list[Optimum], np.ndarray]:
        """Turn fits and a mesh for e' into those for e."""
        (offset, log_scale), support = self._centres(), fits[0].model.base.support
        if abs(log_scale) > _MAX_LOG_SCALE:
            raise ValueError(
                f"At the fitted coefficients, exp(W g) is near exp({log_scale:.0f}), too extreme "
                "to compute with. Subtract a typical value from each column of `prior_log_scale`."
            )
        factor = float(np.exp(-log_scale))
        if support.kind != "real":
            offset, factor = support.side * log_scale, 1.0

        def moved(fit: Optimum) -> Optimum:
            old = fit.model.base.frame
            base = replace(
                fit.model.base, frame=Frame(factor * (old.centre - offset), factor * old.spread)
            )
            return replace(fit, model=replace(fit.model, base=base))

        edges = np.unique(np.clip(factor * (edges - offset), *support.link_range))
        return [moved(fit) for fit in fits], edges

    def scores(self, rows: Rows, by_shift: np.ndarray, by_scale: np.ndarray) -> np.ndarray:
        """From slopes in the location and log scale of e' to those in b, g and an intercept."""
        assert rows.placement is not None
        x, w = self.design.split(rows.design)
        (x_mean, w_mean), scale = self.design.split(self.means), rows.placement[:, 1]
        by_b = by_shift[:, None] * (x / scale[:, None] - x_mean)
        by_g = (by_scale - by_shift * self._centres()[0])[:, None] * (w - w_mean)
        return np.column_stack([by_b, by_g, by_shift * (1 / scale - 1)])


def first_guess(design: Design, rows: Rows, counts: np.ndarray, all_rows: Rows) -> Regression:
    """Regress some rows' own estimates on X, with g at zero."""
    means, constant = all_rows.design.mean(axis=0), are_constant(all_rows.design)
    sds = np.where(constant, np.abs(means), all_rows.design.std(axis=0))
    left, _, right = locate(rows.log_likelihood, rows.hints, rows.likelihood.support)
    anchors, noise = (np.fmin(left, right) + np.fmax(left, right)) / 2, (right - left) / 2
    known, closed = np.isfinite(anchors), np.isfinite(noise)
    typical = np.median(noise[closed]) if closed.any() else 1.0
    roots = (np.sqrt(counts) / np.hypot(np.where(closed, noise, 2 * typical), typical))[known]

    x = design.split((rows.design - means) / sds * ~constant)[0][known]
    x = np.column_stack([np.ones(len(x)), x]) * roots[:, None]
    level, *slopes = np.linalg.lstsq(x, anchors[known] * roots, rcond=1e-9)[0]
    coefs = np.append(slopes, np.zeros(design.widths[1])) / sds
    # An intercept starts with all of the location, and leaves none to e.
    coefs[constant] = (level - means @ coefs) / means[constant]
    spread = np.hypot(anchors[known].std(), typical)
    widths = np.repeat([_MEAN_WIDTH * spread, _SCALE_WIDTH], design.widths) / sds
    # An intercept's prior is for its value at the covariates' means. At zero, which may be as far
    # off as the year 0, it would pin down the slopes and shrink their errors.
    root, varying = np.diag(widths), ~constant & (np.arange(len(coefs)) < design.widths[0])
    root[constant] -= means * widths * varying / means[constant, None]
    return Regression(design, coefs, means, coefs, root)


class Profile(NamedTuple):
    """The objective at some coefficients, with the shape at its best for them.

    The gradient and information are for the z of the coefficients' prior. ``intercept`` is the
    score statistic for a constant column in X. ``response`` is the slope of the shape's best
    parameters in z.
    """

    regression: Regression
    fit: Optimum
    value: float
    gradient: np.ndarray
    information: np.ndarray
    intercept: float
    response: np.ndarray

    @property
    def step(self) -> np.ndarray:
        return np.linalg.solve(self.information, self.gradient)

    @property
    def promise(self) -> float:
        return float(self.gradient @ self.step / 2)

    @property
    def errors(self) -> np.ndarray:
        root = self.regression.root
        return np.sqrt(np.diag(root @ np.linalg.solve(self.information, root.T)))

    @property
    def axes(self) -> np.ndarray:
        """How the distribution of e moves with each independent standard error of b and g.

        A row holds a shift of e, the log of a stretch that follows it, and a step of the shape.
        """
        regression = self.regression
        z = np.linalg.inv(np.linalg.cholesky(self.information))
        moves = regression.design.split(z @ regression.root.T * regression.means)
        offsets, log_scales = (part.sum(axis=1) for part in moves)
        shifts = -offsets * np.exp(-regression._centres()[1])
        return np.column_stack([shifts, -log_scales, z @ self.response.T])


def _node_scores(model: Model, nodes: np.ndarray) -> np.ndarray:
    """Slopes of the log prior in its location, its log scale and then its parameters, by node."""
    step = 1e-3 * np.gradient(nodes)
    up, down = nodes + step, nodes - step
    slope = (model.log_density(up) - model.log_density(down)) / (up - down)
    support = model.base.support
    moves = [-slope, -1 - nodes * slope if support.kind == "real" else -support.side * slope]
    padded = np.pad(moves, [(0, 0), (0, len(model.log_odds))])
    scores = np.vstack([padded, Expansion(model, nodes).scores()]).T
    return np.where(np.abs(scores) < 1e100, scores, 0.0)


def _mass_scores(regression: Regression, rows: Rows, step: float) -> np.ndarray:
    """Slopes of each row's log-likelihood at its point mass, which moves with b and g."""
    (x, w), (b, _) = (regression.design.split(a) for a in (rows.design, regression.coefs))
    u = rows.points[:, None] + step * np.array([-1.0, 1.0])
    values = rows.likelihood.at_values(rows.columns, np.arange(len(rows)), u)
    slope = np.diff(values) / np.diff(u)
    moves = np.column_stack([x, (rows.points - x @ b)[:, None] * w, np.zeros(len(x))])
    return np.where(np.isfinite(slope), slope, 0.0) * moves


@np.errstate(all="ignore")
def _profile(
    regression: Regression, fit: Optimum, rows: Rows, counts: np.ndarray, edges: np.ndarray
) -> Profile:
    """One pass over the rows. The information is the sum of their scores' outer products."""
    model, size = fit.model, len(regression.coefs)
    edges = refine_mesh(model.log_density, edges, 1e-6)
    at_nodes = _node_scores(model, mesh_nodes(edges)[0])
    spread = model.base.frame.spread
    units = block_diag(regression.root, spread)
    z = np.linalg.solve(regression.root, regression.coefs - regression.start)
    value = log_prior(model, fit.smoothness)[0] - z @ z / 2
    if rows.point_mass_at is not None:
        value += null_rows(counts.sum()) * np.log(model.point_mass_prob)
    gradient = np.append(-z, 0.0)
    information = np.diag([*np.ones(size), 0.0, *nominal_precision(model, fit.smoothness)])
    for block, part in regression.place(rows).blocks(edges):
        log_marginal, masses = posterior_on_nodes(part, model, edges)
        expected = masses @ at_nodes
        scores = regression.scores(part, *expected[:, :2].T)
        if rows.point_mass_at is not None:
            scores += masses[:, -1:] * _mass_scores(regression, part, 1e-6 * spread)
        scores = np.hstack([scores @ units, expected[:, 2:]])
        value += counts[block] @ log_marginal
        gradient += counts[block] @ scores[:, : size + 1]
        information += (scores.T * counts[block]) @ scores

    # What the shape could absorb is no information about the coefficients.
    own, rest = slice(size + 1), slice(size + 1, None)
    cross = information[own, rest]
    absorbed = np.linalg.solve(information[rest, rest], cross.T)
    left = information[own, own] - cross @ absorbed
    along = np.linalg.solve(left[:size, :size], left[:size, size])
    score, variance = gradient[size] - along @ gradient[:size], left[size] @ np.append(-along, 1)
    intercept = score**2 / variance if variance > 0 else 0.0
    return Profile(
        regression, fit, value, gradient[:size], left[:size, :size], intercept, -absorbed[:, :size]
    )


def maximise_coefs(
    regression: Regression, fit: Optimum, rows: Rows, counts: np.ndarray, edges: np.ndarray
) -> tuple[Profile, float]:
    """Climb by Fisher scoring, refitting the shape at each step. Also returns the gain in nats."""

    def attempt(now: Profile, step: np.ndarray) -> Profile:
        moved = replace(now.regression, coefs=now.regression.coefs + step)
        model = now.fit.model
        mesh = refine_mesh(model.log_density, edges, 1e-5)
        kernel = build_kernel(moved.place(rows), counts, mesh, model.base.frame, model)
        return _profile(moved, polish(kernel, now.fit), rows, counts, edges)

    first = now = _profile(regression, fit, rows, counts, edges)
    w = regression.design.split(rows.design - regression.means)[1]
    reach = 1.0
    for _ in range(_MAX_STEPS):
        if now.promise < _SETTLED:
            break
        step = regression.root @ now.step
        stretch = np.abs(w @ regression.design.split(step)[1]).max()
        reach = min(reach, _MAX_STRETCH / max(stretch, 1e-9))
        for _ in range(_MAX_HALVINGS if now.promise > _NEGLIGIBLE else 2):
            new = attempt(now, reach * step)
            if new.value > now.value:
                break
            reach /= 3
        else:
            break
        # Far from the optimum, outer products overstate the curvature. The secant measures it.
        remaining = (new.gradient @ now.step) / (now.gradient @ now.step)
        now, reach = new, reach / np.clip(1 - remaining, 0.3, 3.0)
        reach = min(reach, 1.0) if abs(remaining) < 0.3 else reach
    settled = now.fit.converged and now.promise < _NEGLIGIBLE
    return now._replace(fit=replace(now.fit, converged=settled)), now.value - first.value
