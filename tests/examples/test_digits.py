"""The digits example, on a few images at a quarter of their width."""

import jax
import numpy as np
import pytest

from examples import digits


@pytest.mark.slow
def test_almond_raises_the_likelihood_of_the_vae_that_starts_it(tmp_path, monkeypatch):
    images, labels = digits.load()
    small = images.reshape(-1, 28, 28)[:, 2::4, 2::4].reshape(len(images), -1)
    training, held_out, key = small[:600], small[600:1000], jax.random.key(0)
    vae = digits.fit_vae(key, training, 2, num_steps=400)
    refined = digits.refine(key, vae, training, 2, num_steps=150)

    _, before = digits.embed({"decoder": vae["decoder"]}, held_out)
    places, after = map(np.asarray, digits.embed(refined, held_out))
    gain = after - before
    assert gain.mean() > 3 * gain.std() / len(gain) ** 0.5

    # Draws from the prior give the likelihood without the grid, and as much ink as the data have.
    ink = np.asarray(digits.generate(key, refined, 20_000), float).clip(1e-12, 1 - 1e-12)
    each = held_out @ np.log(ink).T + (1 - held_out) @ np.log1p(-ink).T
    assert after.mean() == pytest.approx(np.log(np.exp(each).mean(1)).mean(), abs=0.05)
    assert ink.mean() == pytest.approx(training.mean(), rel=0.1)

    monkeypatch.chdir(tmp_path)
    digits.draw(images[:64], places, labels[600:1000])
    assert (tmp_path / "digits.png").stat().st_size
