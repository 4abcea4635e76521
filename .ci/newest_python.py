"""Prints the path of the newest released CPython that really runs here, from PATH and pyenv."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

# A pyenv shim is on PATH even when it refuses to run, and a distribution's Python may be unable to make a venv.
QUESTION = """
import ensurepip, json, sys, sysconfig
assert sys.implementation.name == "cpython" and sys.version_info.releaselevel == "final"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(json.dumps([sys.version_info[:3], sys.executable]))
"""


def candidates():
    yield Path(sys.executable)
    for folder in os.get_exec_path():
        yield from (path for path in Path(folder).glob("python3*") if re.fullmatch(r"python3(\.\d+)?", path.name))
    yield from Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/*/bin/python3")


def answers():
    for python in {path.resolve() for path in candidates() if os.access(path, os.X_OK)}:
        done = subprocess.run([python, "-c", QUESTION], capture_output=True, timeout=60)
        if done.returncode == 0:
            yield json.loads(done.stdout)


if __name__ == "__main__":
    print(max(answers())[1])
