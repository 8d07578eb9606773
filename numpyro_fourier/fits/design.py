"""The covariates of a prior, u = X b + exp(W g) e: reading them, and refusing useless ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_fourier.fits import inputs
from numpyro_fourier.fits.supports import Support

ARGUMENTS = ("prior_mean", "prior_log_scale")
# A column is a combination of others if they leave less than this share of its spread, which
# allows for data that were stored in float32.
_COLLINEAR = 1e-6
# Each step of a fit costs the rows times the square of this.
MAX_COLUMNS = 200


@dataclass(frozen=True)
class Design:
    """The widths of X and W, and their columns' labels where a frame or Series had any."""

    widths: tuple[int, ...]
    labels: tuple[list[str] | None, ...]

    def split(self, joined: np.ndarray) -> list[np.ndarray]:
        """The parts of an array's last axis that belong to X and to W."""
        return np.split(joined, self.widths[:1], axis=-1)

    def check_matches(self, other: "Design") -> None:
        """Refuse new rows whose covariates are not those of the fit."""
        for i, name in enumerate(ARGUMENTS):
            fitted, given = self.widths[i], other.widths[i]
            if fitted != given:
                fix = "Pass the same columns, for these rows." if fitted else "Leave it out."
                raise ValueError(
                    f"The prior was fitted with {fitted} columns in `{name}`, but {given} were "
                    f"given. {fix}"
                )
            before, now = self.labels[i], other.labels[i]
            if before and now and before != now and set(before) & set(now):
                raise ValueError(
                    f"`{name}` has the columns {now}, but had {before} in the fit. "
                    "Pass the same ones, in the same order."
                )


def _labels(value: Any) -> list[str] | None:
    if hasattr(value, "columns"):
        return [str(label) for label in value.columns]
    return None if getattr(value, "name", None) is None else [str(value.name)]


def read_design(values: tuple[Any, Any], num_rows: int) -> tuple[Design, np.ndarray]:
    """``prior_mean`` and ``prior_log_scale``, side by side in one matrix."""
    matrices = []
    for name, value in zip(ARGUMENTS, values, strict=True):
        matrix = np.zeros((num_rows, 0)) if value is None else inputs.finite_array(value, name)
        if matrix.ndim < 2:
            column = np.full(num_rows, matrix) if matrix.ndim == 0 else matrix
            matrix = column[None] if num_rows == 1 else column[:, None]
        inputs.check_length(name, len(matrix), num_rows)
        if matrix.ndim > 2 or matrix.shape[1] > MAX_COLUMNS:
            raise ValueError(
                f"`{name}` must have a row for each row of `data`, and at most {MAX_COLUMNS} "
                f"columns; got shape {matrix.shape}."
            )
        matrices.append(matrix.astype(np.float64))
    widths = tuple(matrix.shape[1] for matrix in matrices)
    return Design(widths, tuple(map(_labels, values))), np.hstack(matrices)


def check_design(design: Design, matrix: np.ndarray, support: Support) -> None:
    """Refuse covariates whose coefficients have no meaning, or that the data cannot separate."""
    fix = "Use support='real', and transform u inside the likelihood, as with exp(u) or logits=u."
    if design.widths[0] and support.kind != "real":
        raise ValueError(f"`prior_mean` would shift the latent out of its `support`. {fix}")
    scalable = support.kind == "real" or (support.kind == "half-line" and support.end == 0)
    if design.widths[1] and not scalable:
        raise ValueError(f"`prior_log_scale` would stretch the latent out of its `support`. {fix}")
    if matrix.shape[1] and len(matrix) <= matrix.shape[1] + 2:
        raise ValueError(
            f"{len(matrix)} rows are too few for {matrix.shape[1]} columns in `prior_mean` and "
            "`prior_log_scale`, beside the prior's own location and scale. Use fewer columns."
        )
    for name, labels, part in zip(ARGUMENTS, design.labels, design.split(matrix), strict=True):
        names = [repr(label) for label in labels or range(part.shape[1])]
        constant = are_constant(part)
        # Once the scale varies, it multiplies the location of e, which is then no intercept.
        allowed = int(name == "prior_mean" and design.widths[1] > 0 and part[0, constant].all())
        if constant.sum() > allowed:
            raise ValueError(
                f"Column {names[np.flatnonzero(constant)[-1]]} of `{name}` is constant. The prior "
                "has its own location and scale, so remove that column."
            )
        _check_rank(name, np.array(names)[~constant], part[:, ~constant])


def are_constant(matrix: np.ndarray) -> np.ndarray:
    """Which columns vary by no more than rounding error."""
    return np.ptp(matrix, axis=0) <= 1e-14 * np.abs(matrix).max(axis=0)


def _check_rank(name: str, labels: np.ndarray, matrix: np.ndarray) -> None:
    centred = matrix - matrix.mean(axis=0)
    centred /= np.abs(centred).max(axis=0)
    triangle = np.linalg.qr(centred / np.linalg.norm(centred, axis=0), mode="r")
    for j in np.flatnonzero(np.abs(np.diag(triangle)) < _COLLINEAR)[:1]:
        shares = np.abs(np.linalg.solve(triangle[:j, :j], triangle[:j, j]))
        others = ", ".join(labels[:j][shares > 1e-3 * shares.max()])
        raise ValueError(
            f"`{name}` is collinear: column {labels[j]} is a combination of a constant and "
            f"column {others}. Remove one of them, such as one level of a set of dummies."
        )
