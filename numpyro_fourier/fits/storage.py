"""The parts of a pickled fit as versioned plain data, so that the classes here are free to change.

docs/saving.md gives the format. A change to it needs a new version and a step in ``upgraded``.
"""

from typing import Any

import numpy as np

from numpyro_fourier.fits.bases import Base, Frame
from numpyro_fourier.fits.mixture import Mixture
from numpyro_fourier.fits.model import Model
from numpyro_fourier.fits.optimum import Optimum
from numpyro_fourier.fits.supports import Support

VERSION = 3

State = dict[str, Any]


def write_support(support: Support) -> State:
    return {"kind": support.kind, "low": float(support.low), "high": float(support.high)}


def read_support(state: State) -> Support:
    return Support(state["kind"], state["low"], state["high"])


def write_candidate(fit: Optimum) -> State:
    model, base = fit.model, fit.model.base
    return {
        "shape": base.shape,
        "is_mixture": isinstance(base, Mixture),
        "frame": [float(x) for x in (base.frame.centre, base.frame.spread, base.frame.floor)],
        "base_params": model.params,
        "coefs": model.coefs,
        "log_odds": model.log_odds,
        "smoothness": float(fit.smoothness),
        "log_evidence": float(fit.log_evidence),
        "covariance_factor": fit.factor,
        "converged": bool(fit.converged),
    }


def read_candidate(state: State, support: Support) -> Optimum:
    # A mixture's handicap is not kept, since it is already in the evidence.
    family, params = Mixture if state["is_mixture"] else Base, state["base_params"]
    base = family(state["shape"], len(params), support, Frame(*state["frame"]))
    return Optimum(
        Model(base, params, state["coefs"], state["log_odds"]),
        state["smoothness"],
        state["log_evidence"],
        state["covariance_factor"],
        state["converged"],
    )


def upgraded(state: State) -> State:
    """The state of a pickle of any version, in the present one."""
    if "_fits" in state:
        state = _from_version_1(state)
    if state["version"] == 2:  # a prior's band then stays the normal approximation that it was
        state = state | {"version": 3} | ({"band_draws": None} if "likelihood" in state else {})
    if state["version"] > VERSION:
        raise ValueError(
            f"This fit was pickled in format version {state['version']}, but this release of "
            f"numpyro_fourier reads only up to version {VERSION}. Upgrade numpyro_fourier."
        )
    return state


def _from_version_1(old: State) -> State:
    """Version 1 is the fit's ``__dict__``, which holds instances of internal classes.

    Pickle fills each instance's ``__dict__`` without calling it, so the attributes read here have
    the names of that release, whatever the classes have since become. The classes need only stay
    importable from where they were, which the pickles in tests/fits/saved check.
    """
    old = dict(old)
    fits = [vars(fit) for fit in old.pop("_fits")]
    support = vars(vars(vars(old.pop("_model"))["base"])["support"])
    del old["_distributions"]
    state = {
        "version": 2,
        "support": {name: support[name] for name in ("kind", "low", "high")},
        "candidates": [_candidate_from_version_1(fit) for fit in fits],
    }
    for name in ("log_likelihood", "smoothness", "point_mass_at", "point_mass_prob"):
        state[name] = old.pop(f"_{name}")
    if "_likelihood" in old:
        likelihood, design = vars(old.pop("_likelihood")), vars(old.pop("_design"))
        regression = old.pop("_regression")
        state |= {
            "likelihood": likelihood["function"],
            "link_limits": likelihood["limits"],
            "mesh": old.pop("_edges"),
            "row_shapes": old.pop("_row_shapes"),
            "widths": design["widths"],
            "labels": design["labels"],
            "coefs": vars(regression)["coefs"] if regression else np.zeros(0),
            "coef_errors": np.append(old.pop("mean_coef_errors"), old.pop("scale_coef_errors")),
            "coef_axes": None if regression else np.zeros((0, 0)),
        }
        del old["mean_coefs"], old["scale_coefs"]
    return state | {"attributes": old}


def _candidate_from_version_1(fit: State) -> State:
    model = vars(fit["model"])
    base = vars(model["base"])
    return {
        "shape": base["shape"],
        "is_mixture": "handicap" in base,
        "frame": [vars(base["frame"])[name] for name in ("centre", "spread", "floor")],
        "base_params": model["params"],
        "coefs": model["coefs"],
        "log_odds": model["log_odds"],
        "smoothness": fit["smoothness"],
        "log_evidence": fit["log_evidence"],
        "covariance_factor": fit["factor"],
        "converged": fit["converged"],
    }
