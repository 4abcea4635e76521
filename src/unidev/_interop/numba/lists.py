"""Read-only Numba types for Awkward's arrays, which has none: `numpy.asarray` of any list could be written."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import awkward as ak
import numpy as np
from awkward._connect.numba import arrayview
from awkward._connect.numba.layout import ContentType, NumpyArrayType
from numba.core.typeconv import Conversion
from numba.core.typing.templates import builtin_registry
from numba.extending import lower_cast


def is_lists(kind: Any) -> bool:
    return isinstance(kind, arrayview.ArrayViewType)


def unwritable(kind: Any) -> Any:
    """The type of an Awkward array with all its values read-only."""
    return arrayview.ArrayViewType(marked(kind.type, itertools.repeat(True)), kind.behavior, kind.fields)


def marked(part: Any, readonly: Iterator[bool]) -> Any:
    """A part of a layout's type. `readonly` has an answer for each array of values in it, depth first."""
    if isinstance(part, NumpyArrayType):
        return NumpyArrayType(part.arraytype.copy(readonly=next(readonly)), part.parameters)
    if isinstance(part, ContentType):
        names = inspect.signature(type(part).__init__).parameters
        return type(part)(*[marked(getattr(part, name), readonly) for name in list(names)[1:]])
    return type(part)(marked(each, readonly) for each in part) if isinstance(part, list | tuple) else part


def typed_as(array: Any, kind: Any) -> Any:
    """Awkward launches a kernel only with an array of the very type in its signature."""
    if array.numba_type is kind:
        return array
    twin, view = ak.Array(array), array._numbaview
    twin._numbaview = type(view)(kind.type, view.behavior, view.lookup, view.pos, view.start, view.stop, view.fields)
    return twin


def _is_typing_of_asarray(template: Any) -> bool:
    return template.key is np.asarray and any(
        cell.cell_contents is arrayview.type_asarray for cell in template.generic.__closure__ or ()
    )


def teach_numba() -> None:
    (template,) = filter(_is_typing_of_asarray, builtin_registry.functions)

    def generic(self: Any) -> Any:
        writable = arrayview.type_asarray(self.context)

        def typer(arrayview: Any) -> Any:
            array = writable(arrayview)
            return None if array is None else array.copy(readonly=not arrayview.type.arraytype.mutable)

        return typer

    def can_convert_to(self: Any, context: Any, other: Any) -> Any:
        return Conversion.safe if is_lists(other) and unwritable(self) == other else None

    template.generic, arrayview.ArrayViewType.can_convert_to = generic, can_convert_to
    lower_cast(arrayview.ArrayViewType, arrayview.ArrayViewType)(lambda context, builder, old, new, value: value)
