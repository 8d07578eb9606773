"""The history of an ALMOND fit."""

from typing import Any

import jax
import numpy as np

from numpyro_fourier.almond.inference import ALMOND
from numpyro_fourier.almond.results.fitted import unwrapped
from numpyro_fourier.almond.state.state import ALMONDRunResult
from numpyro_fourier.plots.canvas import BLUE, VERMILION, plain, pyplot

_MAX_PARAM_PANELS = 9
_STYLES = ("-", "--", "-.", ":")
_COLOURS = (BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Okabe and Ito's


def plot_convergence(almond: Any, result: ALMONDRunResult | None = None) -> Any:
    """Plot the params, the acceptance rate, the step size and the chain length against the step.

    Each param's panel has its estimate, and behind that, faintly, the iterates of which it is an
    average. At most nine params are shown, the smallest first, and no network. If no chains
    were moved, as when ``fit`` computes the likelihood, the loss takes the place of their panels.

    Args:
        almond: The object that made ``result``, or by itself the result of ``ALMOND.fit`` or
            ``fit_mixed``.
        result: What its ``run`` returned.

    Returns:
        An array of the Matplotlib Axes.
    """
    if result is None:
        fit = unwrapped(almond, "almond")
        almond, result = ALMOND(fit._programs.call.model.source), fit.result
    trace = almond.get_trace(result)
    steps = trace["step"]
    if not len(steps):
        raise ValueError("This fit has taken no steps. Pass what ALMOND.run returns.")

    def columns(values: Any) -> np.ndarray:
        return np.hstack([x.reshape(len(steps), -1) for x in jax.tree.leaves(values)])

    names = sorted(trace["params"], key=lambda name: columns(trace["params"][name]).size)
    names = names[:_MAX_PARAM_PANELS]
    moved = np.isfinite(trace["step_size"]).any()  # a computed likelihood moves no chains
    others = ("acceptance_rate", "step_size", "chain_length") if moved else ("loss",)
    count = len(names) + len(others)
    rows = -(-count // 3)
    figure = pyplot().figure(figsize=(9, 2.4 * rows), layout="constrained")
    axes = np.array([figure.add_subplot(rows, 3, k + 1) for k in range(count)])
    for ax, name in zip(axes, names, strict=False):
        estimates, iterates = (columns(trace[kind][name]) for kind in ("params", "iterates"))
        for k in range(estimates.shape[1]):
            colour = _COLOURS[k % len(_COLOURS)]
            ax.plot(steps, iterates[:, k], color=colour, alpha=0.3, linewidth=0.8)
            ax.plot(steps, estimates[:, k], _STYLES[k % len(_STYLES)], color=colour, label=f"[{k}]")
        if 1 < estimates.shape[1] <= len(_COLOURS):
            ax.legend(frameon=False, fontsize="small", ncols=2)
        ax.set_ylabel(plain(name))
    for ax, name in zip(axes[len(names) :], others, strict=True):
        ax.plot(steps, trace[name], color="0.25")
        ax.set_ylabel(name.replace("_", " "))
        if moved:
            ax.set_ylim(0, 1.05 if name == "acceptance_rate" else 1.1 * np.nanmax(trace[name]))
    for ax in axes:
        ax.set_xlabel("step")
    return axes
