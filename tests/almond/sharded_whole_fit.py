"""Fits sharded data in one process or two, and prints the answers. Run by test_sharding.py."""

import json
import resource
import sys

import jax
import numpy as np

if len(sys.argv) > 1:
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
else:
    jax.config.update("jax_num_cpu_devices", 4)


def main():
    import numpyro_fourier as nf
    from numpyro_fourier.almond.marginal.quadrature import Quadrature
    from tests.almond.models import answers, panel, panel_data

    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    data = [jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in panel_data()]
    fit = nf.ALMOND(panel).fit(jax.random.key(0), *data, progress_bar=False)
    marginal = fit._here.marginal
    assert isinstance(marginal, Quadrature)
    with jax.enable_x64(True):
        arrays = [*marginal.joint.programs.call.arrays, *next(marginal._pass.weighted())]
    report = answers(fit) | {
        "shares": [x.addressable_shards[0].data.size / x.size for x in arrays],
        "effects": fit.effects("u", param_uncertainty=False)["mean"][:5].tolist(),
        "sd": float(np.ravel(fit.distribution("u").scale)[0]),
    }
    print(json.dumps(report))
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


main()
