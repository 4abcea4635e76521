"""Notices `cupy.add(a, b, out=x)` where only `x` is a `UniArray`.

CuPy then calls no override. It takes `x` through the CUDA Array Interface, ignores the read-only flag, and has no
Python frame of its own, so only the call that is under way tells a write from a read.
"""

import dis
import functools
from collections.abc import Mapping
from itertools import pairwise
from types import CodeType, FrameType

from unidev._array import export
from unidev._array.native_operators import prepare_native_write
from unidev._exchange.wrapper import Wrapper


@functools.lru_cache(maxsize=256)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PRECALL")]


@functools.lru_cache(maxsize=1024)
def _keywords_of(code: CodeType, offset: int) -> tuple[bool, list[str]]:
    """For the call at `offset`: whether it spells out the keyword `out`, and the variables that it unpacks by `**`."""
    *steps, call = (step for step in _steps_of(code) if step.offset <= offset)
    if call.opname == "KW_NAMES":  # Python 3.11 calls a builtin from the PRECALL that follows.
        return _names_out(code, call), []
    if steps and (call.opname == "CALL_KW" or steps[-1].opname == "KW_NAMES"):
        return _names_out(code, steps[-1]), []
    if call.opname != "CALL_FUNCTION_EX":
        return False, []
    own = [step for step in steps if _start(step) >= _start(call)]
    spelled = any(
        _names_out(code, step)
        # A keyword has its call's position. The others are keys of a dict display.
        and (_start(step) == _start(call) or before.opname == "BUILD_MAP" or after.opname == "BUILD_CONST_KEY_MAP")
        for before, step, after in zip(own, own[1:], own[2:], strict=False)
    )
    merged = [step.argval for step, after in pairwise(own) if after.opname == "DICT_MERGE"]
    return spelled, [name for name in merged if type(name) is str]


def _names_out(code: CodeType, step: dis.Instruction) -> bool:
    constant = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else None
    return "out" in (constant if type(constant) is tuple else (constant,))


def _start(step: dis.Instruction) -> tuple[int, ...]:
    return () if step.positions is None else (step.positions.lineno or 0, step.positions.col_offset or 0)


def is_passing_out(frame: FrameType) -> bool:
    spelled, variables = _keywords_of(frame.f_code, frame.f_lasti)
    unpacked = (frame.f_locals.get(name, frame.f_globals.get(name)) for name in variables)
    return spelled or any(isinstance(options, Mapping) and options.get("out") is not None for options in unpacked)


def _check(array: Wrapper, asker: FrameType) -> None:
    if is_passing_out(asker):
        prepare_native_write(array, "cupy", "a call with out=")


def install() -> None:
    export.interface_checks.append(_check)
