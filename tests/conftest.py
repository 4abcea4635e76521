import os

# These must be set before the frameworks are imported.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("SCIPY_ARRAY_API", "1")

import hypothesis
import jax
import pytest

from tests.support import one_pool, without_torch

one_pool.use_if_asked()
WITHOUT_TORCH = os.environ.get("UNIDEV_TEST_WITHOUT_TORCH") == "1"
if WITHOUT_TORCH:
    without_torch.install()

import unidev.testing  # noqa: E402
from tests.support.arrays import GPU_DEVICES, HOST_DEVICES, has_gpu  # noqa: E402
from unidev._core import runtime  # noqa: E402

collect_ignore = ["install"]  # These download packages; `make test-install` names them.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(unidev.testing)
    if WITHOUT_TORCH:
        config.pluginmanager.register(without_torch)


def pytest_terminal_summary(terminalreporter):
    if WITHOUT_TORCH:
        skipped = [
            each for each in terminalreporter.stats.get("skipped", []) if without_torch.REASON in str(each.longrepr)
        ]
        terminalreporter.write_line(f"{len(skipped)} skipped: {without_torch.REASON}", yellow=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        if os.environ.get("UNIDEV_REQUIRE_GPU") == "1":
            pytest.fail("UNIDEV_REQUIRE_GPU=1, but CuPy, JAX and torch do not all see a GPU", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _jax_on_the_host_unless_marked(request):
    """A test without the marker `gpu` means the host where it names no device, and so do the programs it starts."""
    if request.node.get_closest_marker("gpu") or not has_gpu():
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        jax.config.update("jax_default_device", jax.devices("cpu")[0])
        yield
        jax.config.update("jax_default_device", None)


@pytest.fixture(autouse=True)
def _no_check_outlives_its_test():
    yield
    runtime.current.pending_checks.clear()


@pytest.fixture(params=HOST_DEVICES)
def host_device(request):
    return request.param


@pytest.fixture(params=GPU_DEVICES)
def gpu_device(request):
    return request.param


@pytest.fixture
def x64():
    """JAX with 64-bit types; it has none otherwise."""
    with jax.enable_x64(True):
        yield
