"""`import unidev`, NumPy included, in a new interpreter."""

import functools
import os
import subprocess
import sys
import tempfile

from benchmarks.harness import Row, best_of


def import_time(module, bytecode):
    program = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    # Both get compiled files, as after an installation, wherever they were loaded from.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def rows():
    with tempfile.TemporaryDirectory() as bytecode:
        ours, peer = best_of((functools.partial(import_time, name, bytecode) for name in ("unidev", "numpy")), 9)
    yield Row("`import unidev`", ours, "`import numpy`", peer, 1.5)
