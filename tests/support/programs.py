"""Runs a program in a process of its own, for what ends, limits or forks a process."""

import os
import subprocess
import sys
import textwrap

from tests.support.pages import ROOT


def run_program(source, *arguments, timeout=120, **environment):
    command = [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source), *arguments]
    env = os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout)


def output_of(source, *arguments, **options):
    """What a program prints. It must exit with 0, and report no exception, not even an ignored one."""
    done = run_program(source, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert "Exception ignored" not in done.stderr, done.stderr
    return done.stdout
