"""Runs or fits a model on four devices and prints what happened. Run by test_sharding.py."""

import json
import re
import sys

import jax
import numpy as np

if len(sys.argv) > 2:
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)
else:
    jax.config.update("jax_num_cpu_devices", 4)


def sharded(x):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def steps():
    import numpyro_fourier as nf
    from numpyro_fourier.almond.optim.step import advance
    from numpyro_fourier.almond.state.resume import on_device
    from tests.almond.models import fit, normal_means, normal_means_data

    x = sharded(normal_means_data(400).astype("float32"))
    almond = nf.ALMOND(normal_means)
    result = fit(almond, x, steps=100)
    report = {name: float(value) for name, value in result.params.items()}
    report["shard"] = result.state.position.addressable_shards[0].data.shape
    if jax.process_count() == 1:
        joint, state = on_device(almond._bind((x,), {}), result.state)
        step = jax.jit(lambda *args: advance(*args, 1, True, settings=almond._settings))
        code = step.lower(joint, state).compile().as_text()
        pattern = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\("
        report["exchanged"] = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(pattern, code)))
    return report


def whole_fit():
    import numpyro_fourier as nf
    from numpyro_fourier.almond.marginal.quadrature import Quadrature
    from tests.almond.models import answers, panel, panel_data

    fit = nf.ALMOND(panel).fit(jax.random.key(0), *map(sharded, panel_data()), progress_bar=False)
    marginal = fit._here.marginal
    assert isinstance(marginal, Quadrature)
    with jax.enable_x64(True):
        arrays = [*marginal.joint.programs.call.arrays, *next(marginal._pass.weighted())]
    return answers(fit) | {
        "shares": [x.addressable_shards[0].data.size / x.size for x in arrays],
        "effects": fit.effects("u", param_uncertainty=False)["mean"][:5].tolist(),
        "sd": float(np.ravel(fit.distribution("u").scale)[0]),
    }


print(json.dumps({"steps": steps, "whole_fit": whole_fit}[sys.argv[1]]()))
