"""`register_target`: any framework that speaks DLPack, as a source and a target."""

import contextlib
import dataclasses
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import backend_of_type, general_device
from unidev._core import dlpack, dtypes
from unidev._core.buffer import Buffer
from unidev._core.cuda.driver import EVERY_STREAM
from unidev._core.cuda.streams import HOST, LEGACY, Stream, order, resolve_stream, stream_at
from unidev._core.device import parse_target
from unidev._core.errors import CopyNeededError, ReadOnlyError
from unidev._core.layout import Layout
from unidev._core.loan import Loan
from unidev._core.owners import anchored
from unidev._core.plan import Abilities, Plan
from unidev._exchange import routes
from unidev._exchange.borrow import borrowed
from unidev._exchange.export import consumer_stream, lend_capsule
from unidev._exchange.foreign import adopt, ask_dlpack
from unidev._exchange.handover import foresee, hand_over
from unidev._exchange.to import optional_dtype
from unidev._exchange.wrapper import Wrapper, unwrap, unwrap_announced, wrap

# An array may be its own base.
_MOST_BASES = 10_000


def register_target(
    name: str,
    *,
    array_type: type,
    from_dlpack: Callable[[Any], Any],
    to_dlpack: Callable[[Any], Any] | None = None,
    current_stream: Callable[..., Any] | None = None,
    immutable: bool = False,
    negative_strides: bool = False,
    gaps: bool = True,
    alignment: int = 1,
    dtypes: Iterable[Any] | None = None,
) -> None:
    """Make a framework a source and a target of `to`, `borrow` and `runs_on`, under `name`.

    `from_dlpack` gets an object with the DLPack methods, and gives an `array_type`. `to_dlpack` gives such an object
    or a capsule, and is needed only if the arrays have no `__dlpack__`. `current_stream` gives the stream that the
    framework works on; it is given the GPU's number if it has a parameter. `immutable` says that its arrays never
    change. The other keywords say what memory it can hold as it is; any other is copied for it.

    An entry point in the group `unidev.targets`, named as the target, can make this call at its first use.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][\w.-]*", key := name.strip().lower()):
        raise ValueError(f"{name!r} cannot name a target: use a word, such as 'warp'")
    if key in routes.RESERVED_NAMES or key in routes.routes or key in routes.providers:
        raise ValueError(f"the target name {name!r} is taken")
    if not isinstance(array_type, type) or array_type is object:
        raise TypeError(f"the array_type of the target {name!r} must be the class of its arrays, not {array_type!r}")
    if backend_of_type[array_type] is not None or issubclass(array_type, Wrapper) or array_type in routes.readers:
        raise ValueError(f"the target {name!r} cannot have {array_type.__name__}, which belongs to another already")
    for keyword, function in (
        ("from_dlpack", from_dlpack),
        ("to_dlpack", to_dlpack),
        ("current_stream", current_stream),
    ):
        if not callable(function) and (function is not None or keyword == "from_dlpack"):
            raise TypeError(f"the {keyword} of the target {name!r} must be a function, not {function!r}")
    if to_dlpack is None and not hasattr(array_type, "__dlpack__"):
        raise TypeError(f"the target {name!r} needs to_dlpack=, since {array_type.__name__} has no __dlpack__")
    if type(alignment) is not int or alignment < 1 or 64 % alignment:
        raise ValueError(f"the alignment of the target {name!r} must be a power of two up to 64, not {alignment!r}")
    abilities = Abilities(
        key, None, _holding(name, dtypes), alignment, False, negative_strides, gaps, immutable=immutable
    )
    target = RegisteredTarget(abilities, array_type, from_dlpack, to_dlpack, current_stream)
    routes.routes[key], routes.readers[array_type] = target, target.read


def _holding(target: str, names: Iterable[Any] | None) -> Any:
    if names is None:
        return dtypes.IS_SUPPORTED
    try:
        return dtypes.membership(
            [dtypes.as_dtype(each).name for each in ([names] if isinstance(names, str) else names)]
        )
    except TypeError as error:
        raise TypeError(f"the dtypes of the target {target!r} must be a list of dtypes: {error}") from error


class Byway:
    """A target that is reached by way of the backend that holds the most kinds of memory."""

    name: str
    # Whether a share must not let a plain write change an immutable array; see `hand_over`.
    guards = True

    def needs(self, ordinal: int | None) -> Abilities | None:
        return None

    def own_stream(self, ordinal: int) -> Stream | None:
        """The stream that the framework works on, if that is known."""
        return stream_at(LEGACY, ordinal)

    def owns(self, obj: Any) -> bool:
        raise NotImplementedError

    def converted(
        self, native: Any, device: BackendDevice, stream: Stream | None, write: bool, copy: bool | None, scoped: bool
    ) -> contextlib.AbstractContextManager[Any]:
        """The framework's array on the memory of `native`. If `scoped`, its use ends with the block."""
        raise NotImplementedError

    def _way(self, origin: BackendDevice, target: str, stream: Any) -> tuple[BackendDevice, Stream | None]:
        ordinal, (_, _, where) = origin.ordinal, target.partition(":")
        if where.strip():
            backend, kind, number = parse_target(where)
            if backend is not None:
                raise ValueError(f"{target!r} is not a device: say '{self.name}:cpu' or '{self.name}:cuda:0'")
            ordinal = None if kind == "cpu" else (ordinal or 0) if number is None else number
        if ordinal is None:
            return general_device(None), None
        return general_device(ordinal), self.own_stream(ordinal) if stream is None else resolve_stream(stream, ordinal)

    def to(self, x: Any, target: Any, *, dtype: Any, copy: bool | None, stream: Any) -> Any:
        native, origin = unwrap_announced(x, None, copy)
        device, on = self._way(origin, target, stream)
        needs = self.needs(device.ordinal)
        given = hand_over(native, origin, device, optional_dtype(dtype), copy, on, self.guards, needs=needs)
        if given is native and self.owns(x) and stream is None:
            return x
        with self.converted(*device.backend.admit(given), on, False, copy, False) as array:
            return array

    def explain(self, x: Any, target: Any, *, dtype: Any, copy: bool | None) -> Plan:
        native, origin = unwrap(x, None, copy)
        device, _ = self._way(origin, target, None)
        return foresee(native, origin, device, optional_dtype(dtype), copy, self.guards, self.needs(device.ordinal))

    @contextlib.contextmanager
    def borrow(self, x: Any, target: Any, *, write: bool, stream: Any) -> Iterator[Any]:
        native, origin = unwrap(x, None, False if write else None)  # That can be done only once to a capsule.
        device, on = self._way(origin, target, stream)
        needs = self.needs(device.ordinal)
        if write and needs is not None and needs.immutable:
            raise ReadOnlyError(f"a {self.name} array cannot be written; borrow for another target")
        # Where JAX is the only framework, a borrow with no target still gives memory to write.
        carrier = None if device.backend.immutable else device.public
        with (
            borrowed(x if isinstance(x, Wrapper) else native, carrier, write, on, needs) as view,
            self.converted(*unwrap(view), on, write, None, True) as array,
        ):
            yield array


class RegisteredTarget(Byway):
    def __init__(
        self,
        abilities: Abilities,
        array_type: type,
        from_dlpack: Callable[[Any], Any],
        to_dlpack: Callable[[Any], Any] | None,
        current_stream: Callable[..., Any] | None,
    ) -> None:
        self.name, self._abilities, self._array_type = abilities.name, abilities, array_type
        self._from_dlpack, self._to_dlpack, self._current_stream = from_dlpack, to_dlpack, current_stream
        self._stream_takes_gpu = current_stream is not None and _has_required_parameter(current_stream)

    def needs(self, ordinal: int | None) -> Abilities:
        return dataclasses.replace(self._abilities, ordinal=ordinal)

    def own_stream(self, ordinal: int) -> Stream | None:
        if self._current_stream is None:
            return None
        stream = self._current_stream(ordinal) if self._stream_takes_gpu else self._current_stream()
        try:
            return resolve_stream(LEGACY if stream is None else stream, ordinal)
        except (TypeError, ValueError) as error:
            raise TypeError(f"the current_stream of the target {self.name!r} gave no stream: {error}") from error

    def owns(self, obj: Any) -> bool:
        return isinstance(obj, self._array_type)

    @contextlib.contextmanager
    def converted(
        self, native: Any, device: BackendDevice, stream: Stream | None, write: bool, copy: bool | None, scoped: bool
    ) -> Iterator[Any]:
        offer = _Offer(native, device, stream, self.needs(device.ordinal))
        array = self._from_dlpack(offer)
        if not self.owns(array):
            raise TypeError(
                f"the from_dlpack of the target {self.name!r} gave a {type(array).__name__}, "
                f"and its array_type is {self._array_type.__name__}"
            )
        loan = offer.loan()
        shares = loan is not None
        if (write or copy is False) and 0 not in native.shape:
            shares = self._exported(array, None)[0].ptr == device.backend.pointer(native, device)
            if copy is False and not shares:
                raise CopyNeededError(f"copy=False, but the from_dlpack of the target {self.name!r} makes a copy")
        if shares and loan is not None:
            known = anchored(self._root_of(array), _Known())
            known.loan, known.extent = offer.loan, device.backend.layout(native, device).extent()
        try:
            yield array
        finally:
            if scoped and device.ordinal is not None:
                order(stream or device.current_stream(), offer.used_on)
                if loan is not None:
                    loan.close()
        if write and not shares and 0 not in native.shape:
            wrap(native, device, stream)[...] = wrap(*unwrap(array))

    def _exported(self, array: Any, copy: bool | None) -> tuple[Layout, dlpack.ConsumedTensor, Stream | None]:
        producer = array if self._to_dlpack is None else self._to_dlpack(array)
        if dlpack.is_capsule(producer):
            return *dlpack.consume(producer), None
        if not hasattr(producer, "__dlpack__"):
            raise TypeError(
                f"the to_dlpack of the target {self.name!r} gave a {type(producer).__name__}, "
                "which is no capsule and has no __dlpack__"
            )
        return ask_dlpack(producer, None, copy)

    def _root_of(self, array: Any) -> Any:
        """The array of which this is a view, by the attribute that NumPy, torch or Warp has for it."""
        for _ in range(_MOST_BASES):
            bases = [base for name in ("base", "_base", "_ref") if self.owns(base := getattr(array, name, None))]
            if not bases:
                break
            array = bases[0]
        return array

    def read(self, array: Any, copy: bool | None) -> Any:
        """A backend's array on the same memory."""
        layout, tensor, ordered = self._exported(array, copy)
        if tensor.copied and copy is False:
            raise CopyNeededError(f"a {self.name} array gives its values only as a copy; work on one, from asarray(x)")
        found = anchored(self._root_of(array), _Known()).memory_at(layout)
        # A legacy capsule cannot say whether it may be written, but the registration has.
        layout.readonly = self._abilities.immutable or (layout.readonly and not tensor.is_legacy)
        keeper: object
        if isinstance(found, Loan):
            layout.readonly, buffer, keeper = layout.readonly or found.readonly, found.buffer, found.keeper
        else:
            found.immutable, buffer, keeper = self._abilities.immutable, found, (tensor, array)
        if layout.ordinal is None:
            return adopt(layout, keeper, buffer, HOST, None)[0]
        own = self.own_stream(layout.ordinal)
        if own is not None:
            buffer.observe(own)
        elif found is buffer:
            buffer.hidden_stream = stream_at(EVERY_STREAM, layout.ordinal)
        return adopt(layout, keeper, buffer, ordered or own or LEGACY, None)[0]


class _Known:
    """What is known of one array's memory: the loan that it was made from, and a buffer for any other."""

    def __init__(self) -> None:
        self.loan: Callable[[], Loan | None] = lambda: None
        self.extent, self._buffer = (0, 0), Buffer(None)

    def memory_at(self, layout: Layout) -> Loan | Buffer:
        loan, (low, high) = self.loan(), layout.extent()
        # The array may have been given other memory since, which the loan does not keep alive.
        return loan if loan is not None and self.extent[0] <= low <= high <= self.extent[1] else self._buffer


def _has_required_parameter(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    return False


class _Offer:
    """What `from_dlpack` gets. With no `stream`, the framework works on the one that it names."""

    def __init__(self, native: Any, device: BackendDevice, stream: Stream | None, needs: Abilities) -> None:
        self._native, self._device, self._stream, self._needs = native, device, stream, needs
        self.ndim, self.used_on = len(native.shape), stream or device.current_stream()
        self.loan: Callable[[], Loan | None] = lambda: None

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self._device.ordinal)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"this array is offered only on the DLPack device {self.__dlpack_device__()}")
        named = consumer_stream(stream, self._device) or self.used_on
        self.used_on = self._stream or named
        capsule, loan = lend_capsule(self._native, self._device, self.used_on, max_version, copy, needs=self._needs)
        if stream is not None:
            order(named, self.used_on)
        self.loan = weakref.ref(loan)
        return capsule
