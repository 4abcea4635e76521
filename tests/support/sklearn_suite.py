"""scikit-learn's own array-API tests, with a unidev device in the place of torch's CPU.

python -m tests.support.sklearn_suite torch:cpu [PYTEST ARGUMENTS]
python -m tests.support.sklearn_suite native-cpu|native-cuda
"""

import os
import re
import sys
import tempfile
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"

import pytest
import sklearn
from sklearn.utils import _testing

import unidev as ud

PACKAGE = Path(sklearn.__file__).parent
_HAS_CASES = re.compile(r"yield_namespace_device_dtype_combinations|parametrize_with_checks\(\s*list")


class Selection:
    """The cases for torch on one kind of device, without those that mix it with another library."""

    def __init__(self, kind):
        self.pattern = re.compile(rf"\btorch\b.{{1,18}}\b{kind}\b")

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if self.pattern.search(item.name) and " to " not in item.name]


def stand_in(device):
    original = _testing._array_api_for_tests

    def namespace_and_device(name, *arguments, **options):
        return (ud.namespace(device), ud.Device(device)) if name == "torch" else original(name, *arguments, **options)

    for module in list(sys.modules.values()):
        if vars(module).get("_array_api_for_tests") is original:
            module._array_api_for_tests = namespace_and_device


def main(device, *arguments):
    is_native = device.startswith("native-")
    if not is_native:
        stand_in(device)
    if device.startswith("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)
    files = [str(path) for path in sorted(PACKAGE.rglob("test_*.py")) if _HAS_CASES.search(path.read_text("utf-8"))]
    selection = Selection(device.removeprefix("native-") if is_native else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        options = ["-c", os.devnull, "--rootdir", folder, "-p", "no:cacheprovider", "-q", "--tb=line", "--no-header"]
        return pytest.main([*options, "--disable-warnings", *files, *arguments], [selection])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
