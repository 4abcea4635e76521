"""Runs SciPy's own array-API tests on one namespace: `python -m tests.support.scipy_suite NAME [pytest's options]`.

NAME is a device of unidev's, such as `torch:cpu`, or a native library with the prefix `native-`, as in `native-torch`
or `native-jax.numpy`. A device skips what SciPy skips for its framework. On a GPU, also set `SCIPY_DEVICE=cuda`.
Test files, named from SciPy's own folder, take the place of `MODULES`.
"""

import functools
import importlib
import os
import sys
from pathlib import Path

import numpy as np
import pytest

MODULES = [
    "cluster/**/test_vq.py",
    "special/tests/test_logsumexp.py",
    *(f"fft/tests/test_{name}.py" for name in ("basic", "helper")),
    *(f"stats/tests/test_{name}.py" for name in ("entropy", "variation")),
    *(f"stats/tests/test_stats.py::Test{name}" for name in ("Describe", "Zscore", "Moments", "XP_Mean")),
]
# SciPy's name for each backend. What it marks as only for NumPy needs NumPy's own arrays.
SKIPS_LIKE = {"numpy": "array_api_strict", "torch": "torch", "jax": "jax.numpy", "cupy": "cupy"}


def download_for_assertions():
    """SciPy gives its results to `numpy.testing`, unless they are CuPy's or torch's own. A GPU array refuses that."""
    import unidev as ud

    def downloading(assertion, *arguments, **options):
        __tracebackhide__ = True
        return assertion(*(ud.to(x, "numpy") if isinstance(x, ud.UniArray) else x for x in arguments), **options)

    for name in ("allclose", "array_almost_equal_nulp", "array_equal", "array_less"):
        setattr(np.testing, f"assert_{name}", functools.partial(downloading, getattr(np.testing, f"assert_{name}")))


class OnNamespace:
    def __init__(self, name):
        self.name = name

    def pytest_sessionstart(self):
        from scipy import conftest

        import unidev as ud

        if self.name.startswith("native-"):
            self.xp = importlib.import_module(self.name.removeprefix("native-"))
            return
        self.xp = ud.namespace(self.name)
        download_for_assertions()
        # SciPy's fixture adds a list to this, where the standard has had a tuple since 2025.12.
        info = type(self.xp.__array_namespace_info__())
        info.devices = lambda self, as_tuple=info.devices: list(as_tuple(self))
        find_reasons, like = conftest._backends_kwargs_from_request, SKIPS_LIKE[ud.Device(self.name).backend]

        def reasons(*arguments, **options):
            found = find_reasons(*arguments, **options)
            return {self.xp.__name__: found[like]} if like in found else {}

        conftest._backends_kwargs_from_request = reasons

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc):
        if "xp" in metafunc.fixturenames:
            only = pytest.param(self.xp, id=self.name, marks=pytest.mark.array_api_backends)
            metafunc.definition.add_marker(pytest.mark.parametrize("xp", [only], indirect=True))


def _found(module):
    """SciPy moves its tests between releases."""
    return str(next(Path().glob(module))) if "*" in module else module


def main(name, *options):
    os.environ["SCIPY_ARRAY_API"] = "1"
    os.chdir(Path(importlib.import_module("scipy").__file__).parent)
    modules = [] if any(Path(option.partition("::")[0]).is_file() for option in options) else map(_found, MODULES)
    settings = ["-c", os.devnull, "--rootdir=.", "--confcutdir=.", "-p", "no:cacheprovider", "-q"]
    return pytest.main([*settings, "-m", "array_api_backends and not slow", *modules, *options], [OnNamespace(name)])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
