"""Choosing how to integrate: the first method that suits the model and passes its own check."""

import numpy as np

from numpyro_fourier.almond.joint import Joint
from numpyro_fourier.almond.marginal.collapsed.likelihood import Collapsed, suits
from numpyro_fourier.almond.marginal.computed import Computed
from numpyro_fourier.almond.marginal.exact import Exact, Plain, gaussian_posterior
from numpyro_fourier.almond.marginal.importance import Importance
from numpyro_fourier.almond.marginal.quadrature import Quadrature
from numpyro_fourier.almond.marginal.separable import Separable
from numpyro_fourier.almond.mcmc.preconditioners import has_matrix
from numpyro_fourier.almond.model.probe import Probe
from numpyro_fourier.almond.model.structure import SMALL_UNIT

_PRODUCT_DIM = 3  # dimensions up to which a product rule beats importance sampling


def _start(joint: Joint, theta: np.ndarray, z: np.ndarray) -> np.ndarray:
    """For each unit the better of zero and a fixed draw, so that no key matters, or else ``z``."""
    drawn = joint.packing.pack(Probe(joint.programs, theta).draw(theta), 0 * z)
    tried = np.concatenate([z, 0 * z, drawn])
    values = np.nan_to_num(
        joint.evaluate(theta, tried).units, nan=-np.inf, posinf=-np.inf, neginf=-np.inf
    )
    values[0] = -np.inf
    return tried[values.argmax(0), np.arange(z.shape[1])][None]


def computed(
    joint: Joint, theta: np.ndarray, z: np.ndarray, failed: Computed | None = None
) -> Computed | None:
    """The first method to try, or the next after one that ``failed``. None leaves the chains."""
    if not joint.sites.latents:
        return Plain(joint, theta)
    structure, dim = joint.structure, joint.packing.dim
    # Jumps and poles stay where they are as the params move, so on a line enough nodes serve.
    if not (structure.smooth or dim == 1) or joint.programs.rows is not None:
        return None
    collapses = suits(joint) and not isinstance(failed, Collapsed)
    if not (has_matrix(structure) or collapses):
        return None
    z, may_be_normal = _start(joint, theta, z[:1]), structure.smooth and has_matrix(structure)
    if failed is None and may_be_normal and (exact := gaussian_posterior(joint, theta, z)):
        return exact
    if collapses:
        return Collapsed.about(joint, theta, z)
    if dim > SMALL_UNIT or isinstance(failed, Importance):
        return None
    untried = failed is None or isinstance(failed, Exact)
    if dim >= _PRODUCT_DIM and untried and (separable := Separable.about(joint, theta, z)):
        return separable
    untried |= isinstance(failed, Separable)
    if dim <= _PRODUCT_DIM and untried and (found := Quadrature.about(joint, theta, z)):
        return found
    # A network has so many weights that each of these many points would be costly.
    network = any(site.module for site in joint.sites.params)
    return None if network or dim == 1 else Importance.about(joint, theta, z)


def successor(marginal: Computed, axes: np.ndarray) -> Computed | None:
    """The method itself if it passes its check here, or else what to try in its place."""
    return marginal.checked(axes) or computed(
        marginal.joint, marginal.theta, marginal.position, marginal
    )


def verified(joint: Joint, theta: np.ndarray, z: np.ndarray) -> Computed | None:
    """A method whose value has passed its check at these params."""
    found, no_axes = computed(joint, theta, z), np.zeros((len(theta), 0))
    while found and (later := successor(found, no_axes)) is not found:
        found = later
    return found
