"""Lossy compression with a Fourier entropy model. The code is in ``transform_code.py``.

Run ``python examples/compression.py``; it saves ``compression.png``.
"""

import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

FOLDER = Path(__file__).resolve().parent

if __name__ == "__main__":
    runpy.run_path(str(FOLDER / "transform_code.py"), run_name="__main__")
elif __name__ == "compression":
    # JAX looks for the standard library's `compression`, new in Python 3.14, and from any script
    # in this folder it finds this file first. So import nothing heavy, and make way for that one.
    spec = PathFinder.find_spec(__name__, [p for p in sys.path if Path(p).resolve() != FOLDER])
    if spec is not None:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])
