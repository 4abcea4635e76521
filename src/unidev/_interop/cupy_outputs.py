"""Notices `cupy.add(a, b, out=x)` where only `x` is a `UniArray`.

CuPy then calls no override. It takes `x` through the CUDA Array Interface, ignores the read-only flag, and has no
Python frame of its own, so only the call that is under way tells a write from a read.
"""

import dis
import functools
from itertools import pairwise
from types import CodeType, FrameType

from unidev._array import export
from unidev._array.native_operators import prepare_native_write
from unidev._exchange.wrapper import Wrapper

_LOADS_A_VARIABLE = frozenset(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"))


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
    if call.opname != "CALL_FUNCTION_EX" or not call.arg or call.positions is None or call.positions.col_offset is None:
        return False, []
    # A call's own keywords and merges have its position in the source. Those of a call among its arguments do not.
    spelled = any(_names_out(code, step) for step in steps if step.positions == call.positions)
    return spelled, [
        load.argval
        for load, merge in pairwise(steps)
        if merge.opname == "DICT_MERGE" and merge.positions == call.positions
        if load.opname in _LOADS_A_VARIABLE and not merge.is_jump_target
    ]


def _names_out(code: CodeType, step: dis.Instruction) -> bool:
    constant = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else None
    return "out" in (constant if type(constant) is tuple else (constant,))


def is_passing_out(frame: FrameType) -> bool:
    spelled, variables = _keywords_of(frame.f_code, frame.f_lasti)
    # Before Python 3.13, `f_locals` keeps the frame's values until it returns, so it is read only for such a call.
    unpacked = (frame.f_locals.get(name, frame.f_globals.get(name)) for name in variables)
    return spelled or any(isinstance(options, dict) and options.get("out") is not None for options in unpacked)


def _check(array: Wrapper, asker: FrameType) -> None:
    if is_passing_out(asker):
        prepare_native_write(array, "cupy", "a call with out=")


def install() -> None:
    export.interface_checks.append(_check)
