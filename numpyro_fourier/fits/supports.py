"""The four supports, each with a link that maps it to the line on which fits are made."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from numpyro_fourier.columns import first_row
from numpyro_fourier.fits.inputs import as_number

# exp(-700) is still a normal float64, so every link can be inverted up to here.
LINK_LIMIT = 700.0


@dataclass(frozen=True)
class Support:
    """Where a variable u lives.

    Its link t rises with u. It is u itself, the log distance from a half-line's end (negated if
    that is the upper end), the logit of u in an interval, or u wrapped onto a circle.
    """

    kind: str
    low: float = -np.inf
    high: float = np.inf

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def side(self) -> float:
        """-1 for a half-line that runs down from its end, and otherwise 1."""
        return -1.0 if self.kind == "half-line" and self.low == -np.inf else 1.0

    @property
    def end(self) -> float:
        """A half-line's finite end."""
        return self.low if self.side > 0 else self.high

    @property
    def prefix(self) -> str:
        """What the link adds to the name of a distribution."""
        return {"half-line": "log-", "interval": "logit-"}.get(self.kind, "")

    @property
    def link_range(self) -> tuple[float, float]:
        if self.kind == "circle":
            return self.low, self.high
        return (-1e100, 1e100) if self.kind == "real" else (-LINK_LIMIT, LINK_LIMIT)

    def link(self, u: np.ndarray) -> np.ndarray:
        """Map u to t. Values at or beyond an end go to that end of ``link_range``."""
        if self.kind == "real":
            return u
        if self.kind == "circle":
            return self.low + np.mod(u - self.low, self.width)
        u = np.clip(u, self.low, self.high)
        with np.errstate(divide="ignore"):
            t = self.side * np.log(np.abs(u - self.end))
            if self.kind == "interval":
                t = t - np.log(self.high - u)
        return np.clip(t, -LINK_LIMIT, LINK_LIMIT)

    def unlink(self, t: np.ndarray) -> np.ndarray:
        """Map t to u, never onto an end, where a likelihood may be undefined."""
        if self.kind in ("real", "circle"):
            return t
        if self.kind == "half-line":
            u = self.end + self.side * np.exp(self.side * t)
        else:
            u = self.low + self.width * expit(t)
        return np.clip(u, np.nextafter(self.low, np.inf), np.nextafter(self.high, -np.inf))

    def log_jacobian(self, t: np.ndarray) -> np.ndarray:
        """log du/dt."""
        if self.kind == "half-line":
            return self.side * t
        if self.kind == "interval":
            return np.log(self.width) + log_expit(t) + log_expit(-t)
        return np.zeros_like(t)

    def contains(self, u: np.ndarray) -> np.ndarray:
        if self.kind == "interval":
            return (u >= self.low) & (u <= self.high)
        return np.isfinite(u) & (((u > self.low) & (u < self.high)) | (self.kind == "circle"))

    def point_mass(self, value: Any) -> float | None:
        """Read the ``point_mass_at`` argument of a fit."""
        if value is None:
            return None
        point = as_number(value, "point_mass_at")
        if self.kind == "circle":
            return float(self.link(np.array(point)))
        if not self.low <= point <= self.high:
            raise ValueError(
                f"`point_mass_at` is {point:g}, outside the support from {self.low:g} to "
                f"{self.high:g}. Put it inside or at an end."
            )
        return point

    def equals(self, u: np.ndarray, point: float) -> np.ndarray:
        """Which values are the point, also as float32 would have stored it."""
        if self.kind == "circle":
            return self.link(u) == self.link(np.array(point))
        stored = float(np.float32(np.clip(point, -1e38, 1e38)))
        in_float32 = np.array_equal(u, np.clip(u, -1e38, 1e38).astype(np.float32))
        return (u == point) | ((u == stored) & in_float32 & (stored % 1 != 0))

    def check(self, data: np.ndarray, used: np.ndarray) -> None:
        """Refuse data outside the support, in the rows that are used."""
        outside = used & ~self.contains(data)
        if not outside.any():
            return
        problem = f"`data` is outside the support at {first_row(outside)}: {data[outside][0]:.10g}"
        if self.kind == "half-line":
            relation = f"{'above' if self.side > 0 else 'below'} {self.end:.10g}"
            fix = "Widen `support`, or use support='real'."
            if data[outside][0] == self.end:
                fix = f"A half-line excludes its end: pass point_mass_at={self.end:.10g}. {fix}"
            raise ValueError(f"{problem} is not {'positive' if self.low == 0 else relation}. {fix}")
        raise ValueError(
            f"{problem} is not in [{self.low:.10g}, {self.high:.10g}]. "
            "Widen `support` or remove the row."
        )


def parse_support(support: Any, period: float | None) -> Support:
    """Read the ``support`` and ``period`` arguments of a fit."""
    if isinstance(support, str) and support == "circle":
        period = 2 * np.pi if period is None else as_number(period, "period")
        if period <= 0:
            raise ValueError(
                f"`period` must be a positive number, such as 360 or 24; got {period!r}."
            )
        return Support("circle", -period / 2, period / 2)
    if period is not None:
        raise ValueError("`period` applies only to angles. Pass support='circle' with it.")
    unknown = ValueError(
        f"`support` must be 'real', 'positive', 'circle' or a pair (low, high); got {support!r}."
    )
    if isinstance(support, str):
        if support not in ("real", "positive"):
            raise unknown
        low, high = (-np.inf if support == "real" else 0.0), np.inf
    else:
        try:
            low, high = (float(end) for end in support)
        except (TypeError, ValueError):
            raise unknown from None
    if not low < high:
        raise ValueError(f"`support` must be (low, high) with low < high; got ({low}, {high}).")
    if np.isfinite(high - low):
        return Support("interval", low, high)
    return Support("real" if low == -high else "half-line", low, high)
