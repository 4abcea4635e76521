"""Installs unidev as a user would. It needs a package index, so only `make test-install` runs it."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.pages import README, ROOT, blocks_of, run_blocks

ENVIRON = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JAX_", "GIT_"))}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRON, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_url(folder):
    """`build` makes the wheel from the source distribution, which is thereby tested too."""
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT, cwd=folder)
    (wheel,) = (folder / "dist").glob("unidev-*-py3-none-any.whl")
    return wheel.as_uri()


def git_url(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    repository = folder / "repository"
    run("git", "init", repository, cwd=folder)
    git = ["git", f"--git-dir={repository / '.git'}", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run(*git, *settings, "commit", "--message", "Snapshot", cwd=ROOT)
    return f"git+{repository.as_uri()}"


def readme_example(absent):
    """The README's blocks that name none of the absent frameworks."""
    blocks = blocks_of(README.read_text(encoding="utf-8"))
    return [block for block in blocks if not block.needs_gpu and not re.search("|".join(absent), block.code)]


@pytest.mark.parametrize("url_of", [wheel_url, git_url])
def test_an_installation_runs_the_readme_with_numpy_alone_and_with_jax(url_of, tmp_path):
    url, programs = url_of(tmp_path), tmp_path / "venv" / "bin"
    python = programs / "python"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    for extras, present in [([], ["numpy"]), (["unidev[jax]"], ["numpy", "jax"])]:
        run(python, "-m", "pip", "install", url, *extras, cwd=tmp_path)

        frameworks = json.loads(run(programs / "unidev", "doctor", "--json", cwd=tmp_path))["frameworks"]
        absent = [name for name in frameworks if frameworks[name]["status"] == "not installed"]
        assert frameworks.keys() - absent == set(present)

        example = readme_example(absent)
        assert any(present[-1] in block.code for block in example), f"the README has no example for {present}"
        run_blocks(example, python, tmp_path, env=ENVIRON)

    (marker,) = (tmp_path / "venv").glob("lib/*/site-packages/unidev/py.typed")
    assert run(python, "-c", "import unidev; print(unidev.__path__[0])", cwd=tmp_path).strip() == str(marker.parent)
