"""Lets the suite run on a Python that has no torch, when UNIDEV_TEST_WITHOUT_TORCH=1 asks for that.

A test is skipped at the moment when it turns out to need torch, and every other one runs. Only the tests' own
`import torch` gets a stand-in: unidev and other libraries find no torch, as on a user's machine.
"""

import builtins
import importlib.util
import os
from pathlib import Path

import pytest

REASON = "needs torch, and UNIDEV_TEST_WITHOUT_TORCH=1"
_SIGNS_OF_ABSENCE = ("No module named 'torch'", "torch is not installed")
_TESTS = str(Path(__file__).parents[1]) + os.sep
_real_import = builtins.__import__


def _use():
    """While modules are collected, a stand-in only makes more of itself."""
    if "PYTEST_CURRENT_TEST" in os.environ:
        pytest.skip(REASON)
    return _StandIn("torch", (), {})


class _StandIn(type):
    """A class, so that a test module can also derive from it, and ask `isinstance`."""

    def __getattr__(cls, name):
        if name.startswith("_") or name in ("pytestmark", "marks"):
            raise AttributeError(name)
        return cls if name == "Tensor" else _use()

    def __call__(cls, *args, **kwargs):
        return _use()

    __getitem__ = __call__


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    if name.partition(".")[0] == "torch" and str((globals or {}).get("__file__")).startswith(_TESTS):
        return _StandIn("torch", (), {})
    return _real_import(name, globals, locals, fromlist, level)


def install():
    if importlib.util.find_spec("torch"):
        raise pytest.UsageError("UNIDEV_TEST_WITHOUT_TORCH=1, but torch is installed; unset it")
    builtins.__import__ = _import


def _holds_stand_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, _StandIn) or (isinstance(value, list | tuple) and any(map(_holds_stand_in, value)))


def _is_for_want_of_torch(error):
    """Also true of an assertion that quotes a child process's traceback."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_for_want_of_torch, error.exceptions))
    text = f"{error} {getattr(error, 'stderr', '')}".replace("\\", "")
    return any(sign in text for sign in _SIGNS_OF_ABSENCE)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if hasattr(item, "callspec") and _holds_stand_in(item.callspec.params):
        pytest.skip(REASON)
    try:
        return (yield)
    except Exception as error:
        if _is_for_want_of_torch(error):
            pytest.skip(REASON)
        raise


pytest_runtest_setup = pytest_runtest_call
