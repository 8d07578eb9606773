"""What the two fits' results share."""

from typing import Any

import jax
import numpy as np

from numpyro_fourier.density.distribution import FourierBasis
from numpyro_fourier.fits import storage
from numpyro_fourier.fits.bands import credible_band
from numpyro_fourier.fits.draws import Draws
from numpyro_fourier.fits.inputs import as_probability, finite_array, warn
from numpyro_fourier.fits.optimum import Optimum


class Fit:
    """A penalised maximum-likelihood Fourier density, and the rivals that it beat."""

    def __init__(
        self,
        fits: list[Optimum],
        log_likelihood: float,
        smoothness: float,
        point_mass_at: float | None = None,
        point_mass_prob: float = 0.0,
    ) -> None:
        self._point_mass_at, self._point_mass_prob = point_mass_at, float(point_mass_prob)
        self._fits = fits
        self._model = fits[0].model
        self._log_likelihood = float(log_likelihood)
        self._smoothness = float(smoothness)
        self._distributions: dict[Any, FourierBasis] = {}
        if not fits[0].converged:
            warn(
                "The optimiser stopped before it converged, so the fit is not the best of its "
                "kind. Try a smaller `num_freqs` or a larger `smoothness`."
            )
        self._check_precision()

    @property
    def distribution(self) -> FourierBasis:
        """The fitted density, in JAX's current precision. It leaves out any point mass."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        if dtype not in self._distributions:
            # The first use may be inside a traced model, whose tracers must not be kept.
            with jax.ensure_compile_time_eval():
                self._distributions[dtype] = self._model.to_numpyro(dtype)
        return self._distributions[dtype]

    @property
    def point_mass_at(self) -> float | None:
        """Where the point mass is, or ``None`` if there is none."""
        return self._point_mass_at

    @property
    def point_mass_prob(self) -> float:
        """The probability of the point mass, or 0. ``distribution`` is the rest."""
        return self._point_mass_prob

    @property
    def log_likelihood(self) -> float:
        """The total over all rows, weighted, with all constants and without the penalty."""
        return self._log_likelihood

    @property
    def num_freqs(self) -> int:
        """The number of frequencies N."""
        return self._model.num_freqs

    @property
    def smoothness(self) -> float:
        """The weight in the penalty ``smoothness / 2 * sum(k**2 * abs(a_k)**2)``, a_0 = 1."""
        return self._smoothness

    def band(self, grid: Any, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A pointwise credible band for the density of ``distribution``.

        It allows for uncertainty in the coefficients and the base's parameters, and in the choice
        of base, number of frequencies and smoothness. Coverage is near ``prob`` on average over
        the grid, and lower at peaks and edges too sharp for the data to resolve.

        Args:
            grid: Points at which to evaluate the band. It is zero outside the support.
            prob: The probability between the limits at each point.

        Returns:
            The lower and upper limits, each shaped like ``grid``.
        """
        points = finite_array(grid, "grid").astype(np.float64)
        prob, drawn = as_probability(prob), self._posterior_draws()
        if drawn and drawn.complaint:
            warn(drawn.complaint)
        lower, upper = credible_band(self._fits, drawn, points.ravel(), prob)
        return lower.reshape(points.shape), upper.reshape(points.shape)

    def _posterior_draws(self) -> Draws | None:
        """None where Laplace's approximation serves, as it does for values seen exactly."""
        return None

    def _summary(self) -> dict[str, str]:
        summary = {
            "base": self._model.base.name,
            "num_freqs": str(self.num_freqs),
            "smoothness": f"{self.smoothness:.3g}",
            "log_likelihood": f"{self.log_likelihood:.2f}",
        }
        if self._point_mass_at is not None:
            summary["point_mass_at"] = f"{self._point_mass_at:.6g}"
            summary["point_mass_prob"] = f"{self._point_mass_prob:.3f}"
        return summary

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in self._summary().items())
        return f"{type(self).__name__}({fields})"

    def __getstate__(self) -> storage.State:
        own = dict(vars(self))
        return {"version": storage.VERSION, **self._write(own), "attributes": own}

    def __setstate__(self, state: storage.State) -> None:
        state = storage.upgraded(state)
        self._read(state)
        vars(self).update(state["attributes"])

    def _write(self, own: dict[str, Any]) -> storage.State:
        """Plain data for the attributes that it takes out of ``own``. The rest are the user's."""
        del own["_distributions"]
        return {
            "support": storage.write_support(own.pop("_model").base.support),
            "candidates": [storage.write_candidate(fit) for fit in own.pop("_fits")],
            "log_likelihood": own.pop("_log_likelihood"),
            "smoothness": own.pop("_smoothness"),
            "point_mass_at": own.pop("_point_mass_at"),
            "point_mass_prob": own.pop("_point_mass_prob"),
        }

    def _read(self, state: storage.State) -> None:
        support = storage.read_support(state["support"])
        self._fits = [storage.read_candidate(fit, support) for fit in state["candidates"]]
        self._model, self._distributions = self._fits[0].model, {}
        self._log_likelihood, self._smoothness = state["log_likelihood"], state["smoothness"]
        self._point_mass_at = state["point_mass_at"]
        self._point_mass_prob = state["point_mass_prob"]

    @np.errstate(all="ignore")
    def _check_precision(self) -> None:
        """Warn if rounding a typical value to JAX's precision visibly changes its density."""
        dtype = jax.dtypes.canonicalize_dtype(float)
        model, support = self._model, self._model.base.support
        t = model.quantiles(np.linspace(0.02, 0.98, 49))
        u = support.unlink(t)
        gap = np.spacing(np.abs(u).astype(dtype)).astype(np.float64)
        if support.kind == "half-line":
            # The log of the distance from the end is rounded too.
            gap = np.maximum(gap, np.spacing(np.abs(u - support.end).astype(dtype)) * np.abs(t))
        moved = support.link(u - gap * np.sign(u - np.median(u)))
        change = np.abs(model.log_density(moved) - model.log_density(t))
        in_range = np.finfo(dtype).tiny ** 0.9 < np.abs(u).max() < np.finfo(dtype).max ** 0.9
        if in_range and np.quantile(change, 0.75) < 0.02:
            return
        fix = "shift or rescale the data or a prior's covariates"
        if dtype == np.float32:
            fix += ", or call numpyro.enable_x64() first"
        warn(
            f"{dtype} cannot resolve this fit, which lies mostly between {u[0]:.12g} and "
            f"{u[-1]:.12g}. Its log-likelihood and band are right, but `distribution` will give "
            f"inaccurate values: {fix}."
        )
