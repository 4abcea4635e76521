"""The Python examples in the README and the manual."""

import re
import subprocess
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"

_BLOCK = re.compile(
    r"^(?: *<!-- *(?P<note>gpu|not run) *-->\s*\n)? *```(?:python|py) *\n(?P<code>.*?)^ *```", re.M | re.S
)


class Block(NamedTuple):
    line: int
    code: str
    needs_gpu: bool


def blocks_of(text):
    """Every block except the fragments, which `<!-- not run -->` marks."""
    return [
        Block(text.count("\n", 0, match.start("code")), textwrap.dedent(match["code"]), match["note"] == "gpu")
        for match in _BLOCK.finditer(text)
        if match["note"] != "not run"
    ]


def run_blocks(blocks, python, folder, **options):
    """Runs them as one script, as a reader would. Its line numbers are those of the page."""
    script = ""
    for block in blocks:
        script += "\n" * (block.line - script.count("\n")) + block.code
    (folder / "page.py").write_text(script, encoding="utf-8")
    command = [python, "-W", "error", "page.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
