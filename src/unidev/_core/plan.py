"""Decides whether a hand-over shares, copies or refuses. Pure: it sees descriptions, never arrays."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np

from unidev._core.dtypes import IS_SUPPORTED, DType, kind_rank
from unidev._core.errors import CopyNeededError, ExchangeError, UnsupportedTypeError
from unidev._core.layout import Layout
from unidev._core.public import public


@dataclass(slots=True, eq=False, repr=False)  # Each generated method slows the import.
class Abilities:
    """The memory that a target can hold as it is. Planning knows nothing else about a target."""

    name: str
    ordinal: int | None
    holds: Mapping[DType, bool]
    # The pointer's alignment in bytes, beyond that of the elements.
    alignment: int = 1
    unaligned_elements: bool = False
    negative_strides: bool = True
    # Whether elements may lie apart or repeat, as in a column or a broadcast.
    gaps: bool = True
    # Whether the axes may lie in any order, as in a transpose.
    any_order: bool = True
    # Whether its arrays never change, and else whether it can mark one as read-only.
    immutable: bool = False
    marks_readonly: bool = False
    # What the 64-bit dtypes that it lacks become.
    narrower: Mapping[DType, DType] = field(default_factory=dict)


class Memory(Protocol):
    """What planning asks of a buffer."""

    immutable: bool
    write_borrows: int


@public
@dataclass(slots=True)  # Not frozen, which would triple the cost of making one.
class Plan:
    """What a hand-over does. `action` is "share", "copy" or "refuse"; the wording of `reason` may change."""

    action: Literal["share", "copy", "refuse"]
    reason: str
    # The dtype of a copy, and whether it is narrower than the source's although the caller asked for no cast.
    _dtype: DType | None = field(default=None, repr=False)
    _narrows: bool = field(default=False, repr=False)
    _error: type[Exception] = field(default=ExchangeError, repr=False)


SHARE = Plan("share", "the target can hold this memory as it is")


def plan(
    source: Layout,
    origin: str,
    memory: Memory,
    target: Abilities,
    dtype: DType | None = None,
    copy: bool | None = None,
    guard: bool = False,
    rounds: bool = False,
) -> Plan:
    """`origin` is the source's backend; `guard` and `rounds` are as in `hand_over`. Hot path."""
    # The common cases, which the rules below would decide alike.
    if dtype is None and not copy and source.plain and target.holds[source.dtype]:
        if source.ordinal != target.ordinal:
            if copy is None:
                return _move(source.ordinal, target.ordinal, source.dtype)
        elif not (source.ptr % source.dtype.itemsize or source.ptr % target.alignment):
            if memory.write_borrows or (copy is None and (target.immutable or (guard and source.readonly))):
                hazard = _hazard(source, origin, memory, target, copy, guard)
                if hazard is None or 0 in source.shape:
                    return SHARE
                return copy_because(hazard, copy, source.dtype)
            return SHARE
    own = source.dtype if IS_SUPPORTED[source.dtype] else source.dtype.newbyteorder("=")
    wanted = own if dtype is None else dtype
    narrows = False
    if not target.holds[wanted] and not (origin == target.name and wanted == own):
        refusal = _dtype_refusal(source, wanted, target, dtype is not None, rounds)
        if refusal:
            return Plan("refuse", refusal, _error=UnsupportedTypeError)
        wanted, narrows = target.narrower[wanted], True
    if wanted is not own and own.kind == "c" and kind_rank(wanted) in (1, 2):
        reason = f"a cast from {own} to {wanted} would drop the imaginary part; take real(x) or abs(x) first"
        return Plan("refuse", reason, _error=UnsupportedTypeError)

    if narrows:
        reason = f"JAX has x64 off, so {own} becomes {wanted}"
    elif source.ordinal != target.ordinal:
        reason = _move(source.ordinal, target.ordinal, wanted).reason
    elif wanted != source.dtype:
        reason = f"{own} is cast to {wanted}" if wanted != own else "the data has the other byte order"
    elif copy:
        reason = "copy=True asks for a snapshot"
    elif 0 in source.shape:
        return SHARE
    else:
        obstacle = _hazard(source, origin, memory, target, copy, guard)
        if obstacle is None and (origin != target.name or not target.any_order):
            obstacle = layout_obstacle(source, target)
        if obstacle is None:
            return SHARE
        reason = obstacle
    return copy_because(reason, copy, wanted, narrows)


def copy_because(reason: str, copy: bool | None, dtype: DType | None = None, narrows: bool = False) -> Plan:
    if copy is False:
        reason = f"copy=False, but a copy is needed: {reason}; pass copy=None to allow one"
        return Plan("refuse", reason, _error=CopyNeededError)
    return Plan("copy", reason, dtype, narrows)


def worst_of(plans: Iterable[Plan]) -> Plan:
    nothing = Plan("share", "there is no array to hand over")
    return max(plans, key=lambda plan: ("share", "copy", "refuse").index(plan.action), default=nothing)


def layout_obstacle(source: Layout, target: Abilities) -> str | None:
    """Why the target cannot view this memory, although it has the dtype and works where the memory is. Hot path."""
    if not source.literal:
        return "the source applies a pending conjugation or negation as it reads"
    itemsize = source.dtype.itemsize
    if not target.unaligned_elements:
        misaligned = source.ptr % itemsize
        for stride in source.strides:
            misaligned |= stride % itemsize
            if stride < 0 and not target.negative_strides:
                return f"{target.name} cannot hold negative strides"
        if misaligned:
            return f"{target.name} needs elements aligned to their size"
    if not target.gaps and not source.is_dense():
        return f"{target.name} cannot hold a view with gaps or repeats"
    if not target.any_order and not source.is_row_major():
        return "the memory is not row-major"
    if source.ptr % target.alignment:
        return f"{target.name} needs memory aligned to {target.alignment} bytes"
    return None


def can_view(source: Layout, target: Abilities) -> bool:
    return target.holds[source.dtype] and source.ordinal == target.ordinal and not layout_obstacle(source, target)


def _hazard(
    source: Layout, origin: str, memory: Memory, target: Abilities, copy: bool | None, guard: bool
) -> str | None:
    """Why a share would let a write change what must not change."""
    if not target.immutable:
        if guard and copy is None and source.readonly and not target.marks_readonly:
            return f"the memory is immutable or read-only, and {target.name} could write to it; copy=False shares it"
    elif memory.write_borrows:
        return "the memory is borrowed for writing or shared between processes, and an immutable array must not change"
    elif copy is None and guard and not memory.immutable:
        return f"the memory's owner can write to it, and a {target.name} array must not change; copy=False shares it"
    elif copy is None and origin == "numpy" and target.alignment > 1:
        return (
            f"NumPy memory enters {target.name} by copy unless copy=False is given: its alignment is a matter of luck"
        )
    return None


def _dtype_refusal(source: Layout, wanted: DType, target: Abilities, asked: bool, rounds: bool) -> str | None:
    narrower = target.narrower.get(wanted)
    if narrower is None:
        return f"{target.name} has no dtype {wanted}; pass dtype= to cast to one that it has"
    if asked:
        return f"JAX has x64 off, so it has no {wanted}; {x64_remedy(narrower)}"
    if source.ordinal is not None and not (rounds and kind_rank(wanted) > 1):
        return (
            f"JAX has x64 off, and {wanted} values on a GPU cannot be checked to fit {narrower}; {x64_remedy(narrower)}"
        )
    return None


def x64_remedy(narrower: DType | None) -> str:
    cast = "" if narrower is None else f", or ask for the cast with dtype='{narrower}'"
    return f"turn x64 on with jax.config.update('jax_enable_x64', True){cast}"


@functools.cache
def _move(source: int | None, target: int | None, dtype: DType) -> Plan:
    ends = ("the host" if ordinal is None else f"GPU {ordinal}" for ordinal in (source, target))
    return Plan("copy", "the memory moves from {} to {}".format(*ends), dtype)


def checked_copy(copy: Any) -> bool | None:
    """The `copy=` argument, which the rest of unidev compares by identity."""
    if copy is None or copy is True or copy is False:
        return copy
    if isinstance(copy, int | np.integer | np.bool_) and copy in (0, 1):
        return bool(copy)
    raise TypeError(f"copy must be True, False or None, not {copy!r}")
