import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import numpyro_fourier as nf

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def histogram_area(ax):
    return sum(bar.get_width() * bar.get_height() for bar in ax.patches)


def test_fit_is_drawn_with_its_band_and_data():
    data = pd.Series(np.random.default_rng(0).normal(size=200), name=r"$\cost$ in $_")
    fit = nf.fit_density(data)
    ax = nf.plot_density(fit, data)
    ax.figure.canvas.draw()  # raises if the name is parsed as mathtext
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, np.exp(fit.distribution.log_prob(x)), rtol=1e-4)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == fit.band(x)[1].max()
    assert histogram_area(ax) == pytest.approx(1)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$\cost\$ in \$_", "density")


def test_any_distribution_is_drawn_on_given_axes_and_earlier_curves_stay_in_view():
    ax = plt.subplot()
    assert nf.plot_density(dist.Gamma(3.0, 5.0), ax=ax) is ax
    nf.plot_density(nf.FourierBasis.on_real(np.array([1, 0.3j]), scale=5.0), ax=ax)
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, stats.gamma.pdf(x, 3, scale=0.2), rtol=1e-4)
    assert ax.get_ylim()[1] > y.max()
    assert np.trapezoid(*ax.lines[1].get_data()[::-1]) > 0.99


def test_circle_is_polar_with_bins_that_respect_rounding():
    degrees = np.round(np.random.default_rng(0).uniform(0, 360, 20_000), -1)
    ax = nf.plot_density(nf.fit_density(degrees, support="circle", period=360), degrees)
    assert ax.name == "polar"
    assert np.ptp(ax.lines[0].get_xdata()) == pytest.approx(2 * np.pi)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], 1 / 360, rtol=0.2)
    assert ax.get_xticklabels()[2].get_text() == "90"


def test_point_mass_is_marked_and_the_curve_is_the_rest():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(8, 1, 300) * (rng.random(300) < 0.6))
    fit = nf.fit_prior(dist.Poisson, counts, support="positive", point_mass_at=0)
    curve, mark = nf.plot_density(fit).lines
    assert np.trapezoid(*curve.get_data()[::-1]) == pytest.approx(1 - fit.point_mass_prob, abs=0.01)
    assert f"{fit.point_mass_prob:.2f}" in mark.get_label()


def test_exact_zeros_are_left_out_of_the_histogram():
    data = np.append(np.zeros(50), np.random.default_rng(0).gamma(8, size=150))
    ax = nf.plot_density(nf.fit_density(data, support="positive", point_mass_at=0), data)
    assert histogram_area(ax) == pytest.approx(0.75)
    assert np.trapezoid(*ax.lines[0].get_data()[::-1]) == pytest.approx(0.75, abs=0.01)
    assert "0.25" in ax.lines[1].get_label()


def test_a_prior_with_covariates_says_what_is_drawn():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    data = rng.normal(2 * x, 1.5)
    fit = nf.fit_prior(dist.Normal, data, 1.0, prior_mean=x)
    assert nf.plot_density(fit).get_xlabel() == "e, where the latent is X b + e"
    alone, shrunk = nf.plot_shrinkage(fit, data, 1.0, prior_mean=x).collections[0].get_offsets().T
    np.testing.assert_allclose(alone, data, atol=1e-2)
    np.testing.assert_allclose(shrunk, fit.posterior(data, 1.0, prior_mean=x).mean)


@pytest.mark.parametrize("logits", [False, True])
def test_shrinkage_plots_posterior_means_against_raw_estimates(logits):
    hits, trials = np.array([0, 9, 4, 12, 7, 5, 0]), np.array([8, 30, 10, 25, 400, 5, 0])
    raw = hits[:6] / trials[:6]
    if logits:
        fit = nf.fit_prior(lambda u, n: dist.Binomial(n, logits=u), hits, trials)
        rows, raw = slice(1, 5), np.log(raw[1:5] / (1 - raw[1:5]))
    else:
        fit = nf.fit_prior(lambda u, n: dist.Binomial(n, u), hits, trials, support=(0, 1))
        rows = slice(0, 6)
    ax = nf.plot_shrinkage(fit, hits, trials)
    x, y = ax.collections[0].get_offsets().T
    np.testing.assert_allclose(x, raw, atol=1e-3)
    np.testing.assert_allclose(y, fit.posterior(hits, trials).mean[rows])
    assert len(ax.collections) == (3 if logits else 1)


def test_refuses_what_it_cannot_draw():
    with pytest.raises(TypeError, match="fitted_distribution"):
        nf.plot_density([1.0, 2.0])
    with pytest.raises(ValueError, match="one at a time"):
        nf.plot_density(dist.Normal(np.zeros(3)))
    with pytest.raises(ValueError, match="Polar axes"):
        nf.plot_density(dist.Normal(), ax=plt.subplot(projection="polar"))
    with pytest.raises(TypeError, match="result of fit_prior"):
        nf.plot_shrinkage(nf.fit_density([1.0, 2.0]), [1.0])


def enclosed_areas(ax):
    """Within each contour line, from the outermost."""
    polygons = (path.to_polygons()[0].T for path in ax.collections[1].get_paths())
    return np.array([abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in polygons])


@pytest.mark.parametrize(("dim", "rtol"), [(2, 0.03), (3, 0.12)])
def test_contours_enclose_the_masses_that_their_legend_states(dim, rtol):
    covariance = np.array([[4.0, 1.0, 0.0], [1.0, 1.0, 0.3], [0.0, 0.3, 9.0]])[:dim, :dim]
    data = pd.DataFrame(np.eye(dim), columns=["$a_", "b", "c"][:dim])
    found = nf.plot_density(dist.MultivariateNormal(np.zeros(dim), covariance), data)
    ax, last = (found, found) if dim == 2 else (found[1, 0], found[-1, 0])
    ax.figure.canvas.draw()  # raises if the name is parsed as mathtext
    ellipses = np.pi * np.sqrt(3) * stats.chi2.ppf([0.99, 0.9, 0.75, 0.5, 0.25], 2)
    np.testing.assert_allclose(enclosed_areas(ax), ellipses, rtol=rtol)
    assert (last.get_xlabel(), ax.get_ylabel()) == (r"\$a_", "b")
    if dim == 3:
        x, y = found[2, 2].lines[0].get_data()
        np.testing.assert_allclose(y, stats.norm.pdf(x, 0, 3), atol=0.005)


@pytest.mark.parametrize("data", [np.zeros(4), np.zeros((4, 3)), [[0.0, np.nan]]])
def test_points_that_do_not_suit_a_plane_are_refused(data):
    with pytest.raises(ValueError, match="`data` has"):
        nf.plot_density(dist.Normal(np.zeros(2)).to_event(1), data)
