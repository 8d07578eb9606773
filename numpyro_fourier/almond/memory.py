"""Refusing at once what the machine's memory cannot hold."""

import math
import os

from numpyro_fourier.almond.model.sites import Sites

HELD = 2**24  # numbers of draws to hold at once, where they need not all be kept
_USABLE = 0.8  # of the machine's memory
_BYTES_A_TERM = 150  # the least that a fit with latents takes, to find its units and start them


def _installed() -> float:
    known = hasattr(os, "sysconf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if known else math.inf


def check_fit(sites: Sites) -> None:
    terms = sum(math.prod(site.shape) for site in sites.samples)
    if sites.latents and (needed := _BYTES_A_TERM * terms) > _installed():
        raise MemoryError(
            f"A fit of these {terms:,} observations and latents would take at least "
            f"{needed / 2**30:.1f} GiB, and this machine has {_installed() / 2**30:.1f} GiB. Fit "
            "part of the data, or merge equal rows under frequency weights."
        )


def check_draws(each: int, count: int) -> None:
    """For ``count`` draws of so many bytes each."""
    if each * count > (room := _USABLE * _installed()):
        raise MemoryError(
            f"These draws would take {each * count / 2**30:.1f} GiB, and this machine has "
            f"{_installed() / 2**30:.1f} GiB. Lower num_samples to {int(room // each)} at most, "
            "or pass part of the data at a time."
        )
