"""Some work of a body as a CUDA graph, with fixed arrays for its inputs and outputs."""

import bisect
import contextlib
import gc
import operator
import pickle
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.graphs import Graphs, graphs_of
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.protocol.transforms import Scope, Spec, transforms_of
from unidev._backends.registry import backend_of_type, imported_backends
from unidev._bridge.call import spec_of
from unidev._core import runtime
from unidev._core.cuda import graphs
from unidev._core.cuda.graphs import NotCapturableError
from unidev._core.cuda.release import hold_until_done
from unidev._core.cuda.streams import Stream, order
from unidev._exchange.wrapper import unwrap

# From the inputs, and arrays that it may use for the outputs, to the outputs.
Work: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], list[Any]]

# Held for each capture and replay: while torch captures, it refuses random numbers to all other threads.
lock = runtime.fork_safe_lock()

_HOST_GENERATORS: dict[type, Callable[[Any], object]] = {
    random.Random: lambda generator: isinstance(generator, random.SystemRandom) or generator.getstate(),
    np.random.BitGenerator: lambda generator: (
        type(generator) is np.random.BitGenerator or pickle.dumps(generator.state)
    ),
}


class Capture:
    """Records `work` without running it.

    `results` are those of a usual run, and `closed_over` has the objects that the body is known to lead to.
    """

    def __init__(
        self, work: Work, inputs: Sequence[Spec], results: Sequence[Any], device: BackendDevice, closed_over: list[Any]
    ) -> None:
        backend, transforms = device.backend, transforms_of(device.backend)
        self.device, self._on_stream = device, transforms.on_stream
        self.output_specs = outputs = [spec_of(result, backend) for result in results]
        self._fill = indexing_of[backend].fill_many
        _take_turn(device.current_stream())  # The allocator may give out memory that is still in use on this stream.
        with transforms.isolation()():  # A tensor from inference mode would count no writes.
            fixed = [backend.empty(spec.shape, spec.dtype, device) for spec in (*inputs, *outputs)]
        self._inputs, self._outputs = fixed[: len(inputs)], fixed[len(inputs) :]
        self._places = [(backend.pointer(each, device), backend.layout(each, device).nbytes) for each in fixed]
        # CuPy may compile a kernel for this, and the name of its temporary file would pass for the body's random draw.
        self._fill(device, self._outputs, results)

        def fill_outputs() -> None:
            # New array objects, since the body may reshape them.
            out = [each[...] for each in self._outputs]
            values = work([each[...] for each in self._inputs], out)
            unfilled = [at for at, value in enumerate(values) if value is not out[at]]
            self._fill(device, [self._outputs[at] for at in unfilled], [values[at] for at in unfilled])

        def writes() -> list[int]:
            return [transforms.count_writes([each]) if transforms.counts_writes else 0 for each in self._inputs]

        before = writes()
        self._parts = parts = _Parts(graphs.take_stream(device.ordinal or 0), [fixed])
        # Not `__del__`: in a cycle, the collector would finalize the parts as well, whoever holds them by then.
        weakref.finalize(self, _retire, parts).atexit = False
        _take_turn(parts.stream)  # torch resets there the random state that pending replays read.
        parts.launch, used = _record(fill_outputs, device, parts.stream, parts.kept, closed_over)
        self._is_written = list(map(operator.ne, before, writes()))
        own = set(map(id, fixed))
        arrays = [each for each in closed_over if backend_of_type[type(each)] is not None]
        self.outside = list({id(each): each for each in (*arrays, *used) if id(each) not in own}.values())
        parts.kept.append(self.outside)
        self._watches = [watch for each in self.outside if (watch := _watch(each))]
        spans = [(each, span) for each in self.outside if (span := _span(each, device))]
        self._outside_spans = _merged(span for _, span in spans)
        self._owners = {device, *(unwrap(each)[1] for each, _ in spans)}

    def is_fresh(self) -> bool:
        """Whether what it uses outside itself is still where it was. Hot path."""
        return all([read(array) == mark for read, array, mark in self._watches])  # noqa: C419

    def overlaps(self, arrays: Sequence[Any]) -> bool:
        """Whether a write to one of these inputs could be meant to change something else that the body uses."""
        spans = [*filter(None, (_span(each, self.device) for each in arrays)), *self._outside_spans]
        return len(_merged(spans)) < len(spans)

    def replay(self, arrays: Sequence[Any], writes_back: bool) -> list[Any]:
        """New outputs for the inputs `arrays`, on the current stream."""
        device, stream = self.device, self.device.current_stream()
        _take_turn(stream)
        self._fill(device, self._inputs, arrays)
        self._launch(stream, contextlib.nullcontext())
        if writes_back:
            self._write_back(arrays, stream)
        return device.backend.copy_many(self._outputs, [spec.dtype for spec in self.output_specs], device)

    def _write_back(self, arrays: Sequence[Any], stream: Stream) -> None:
        """A raw kernel's write is not counted. So all inputs go back, and unseen by autograd if none was counted."""
        device, copy = self.device, runtime.current.driver.copy
        for at, array in enumerate(arrays):
            if self._is_written[at]:
                self._fill(device, [array], [self._inputs[at]])
            elif (layout := device.backend.layout(array, device)).nbytes and layout.literal and layout.is_row_major():
                copy(layout.ptr, *self._places[at], stream._handle, stream._ordinal)

    def replay_at(self, pointers: Sequence[int], stream: Stream) -> None:
        """For row-major inputs and then outputs, at addresses that are valid in the order of `stream`. Hot path."""
        copy, handle, ordinal = runtime.current.driver.copy, stream._handle, stream._ordinal
        count = len(self._inputs)
        _take_turn(stream)
        for source, (fixed, nbytes) in zip(pointers, self._places[:count], strict=False):
            if nbytes:
                copy(fixed, source, nbytes, handle, ordinal)
        self._launch(stream, self._on_stream(self.device, stream))
        for destination, (fixed, nbytes) in zip(pointers[count:], self._places[count:], strict=True):
            if nbytes:
                copy(destination, fixed, nbytes, handle, ordinal)

    def _launch(self, stream: Stream, on_stream: Scope) -> None:
        """What the body closes over was written on its framework's stream, and may be rewritten there. Hot path."""
        usual = {owner.current_stream() for owner in self._owners}
        for each in usual:
            order(stream, each)
        with on_stream:
            self._parts.launch()
        for each in usual:
            order(each, stream)


def _take_turn(stream: Stream) -> None:
    """Replays on a GPU follow one another, since they share their fixed arrays and torch's random state. Hot path."""
    latest = runtime.current.latest_replays
    order(stream, latest.get(stream._ordinal, stream))
    latest[stream._ordinal] = stream


class _Parts:
    """What must outlast a capture's pending replays."""

    launch: Callable[[], None]

    def __init__(self, stream: Stream, kept: list[object]) -> None:
        self.stream, self.kept = stream, kept
        self._idle_streams = runtime.current.capture_streams[stream._ordinal]

    def __del__(self) -> None:
        stream, idle_streams = self.stream, self._idle_streams
        vars(self).clear()  # The graph goes before another can have its stream.
        idle_streams.append(stream)


def _retire(parts: _Parts) -> None:
    with contextlib.suppress(Exception):  # A finalizer never raises, and the driver may be gone.
        hold_until_done(parts, runtime.current.latest_replays[parts.stream._ordinal])


def _record(
    work: Callable[[], None], device: BackendDevice, stream: Stream, kept: list[object], closed_over: list[Any]
) -> tuple[Callable[[], None], list[Any]]:
    """What launches the graph of `work`, and the arrays that were alive before it and whose memory it uses."""
    leader = graphs_of(device)
    assert leader is not None
    members = _members(device, leader)
    readers = _HOST_GENERATORS | {
        kind: read for each in members.values() for kind, read in each.host_generators.items()
    }
    # A body may reach an array by any way, such as a module's attribute or a library's cache.
    kinds = (*(member.backend.array_type for member in members), *readers)
    alive = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    alive += [each for each in closed_over if issubclass(type(each), kinds) and not gc.is_tracked(each)]

    def chance() -> list[object]:
        return [read(each) for kind, read in readers.items() for each in alive if issubclass(type(each), kind)]

    before = chance()
    with contextlib.ExitStack() as scopes:
        for member, its_graphs in members.items():
            scopes.enter_context(its_graphs.taking_part(member, stream, kept))
        scopes.enter_context(_undisturbed(stream))
        graph = leader.capture(device, stream, work)
    if chance() != before:
        raise NotCapturableError("it draws random numbers whose state is on the host")
    addresses = sorted(graphs.addresses_in(graph.handle, stream._ordinal))

    def is_used(array: Any) -> bool:
        span = _span(array, device)
        return span is not None and bisect.bisect_left(addresses, span[0]) < bisect.bisect_left(addresses, span[1])

    return graph.launch, list(filter(is_used, alive))


def _members(device: BackendDevice, leader: Graphs) -> dict[BackendDevice, Graphs]:
    """With the other frameworks that a body may use, so that one graph serves a step that is written in two."""
    ordinal = device.ordinal or 0
    guests = [each for each in imported_backends() if each.name in leader.guests and ordinal < each.count("cuda")]
    devices = [device, *(guest.device("cuda", ordinal) for guest in guests)]
    return {each: graphs for each in devices if (graphs := graphs_of(each))}


class _Guard(runtime.Observer):
    """Stops what unidev would do for a body at once, and so on no replay."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def on_event(self, kind: runtime.Kind, nbytes: int, reason: str) -> None:
        if kind in ("transfer", "host wait") and threading.get_ident() == self._thread:
            raise NotCapturableError(reason)

    def on_draw(self) -> None:
        if threading.get_ident() == self._thread:
            raise NotCapturableError("it draws random numbers from a generator of unidev's")

    def on_loan(self, layout: Any, loan: Any, view: Any, device: Any) -> None:
        if threading.get_ident() == self._thread and not loan.is_open_on(self._stream):
            raise NotCapturableError("it hands an array to a framework that works on another stream")


@contextlib.contextmanager
def _undisturbed(stream: Stream) -> Iterator[None]:
    """The garbage collector is off too: a finalizer that frees GPU memory would break the capture."""
    guard, collects = _Guard(stream), gc.isenabled()
    runtime.add_observer(guard)
    gc.disable()
    try:
        yield
    finally:
        runtime.remove_observer(guard)
        if collects:
            gc.enable()


def _span(array: Any, device: BackendDevice) -> tuple[int, int] | None:
    """The addresses of an array on the GPU of `device`. None for any other object."""
    backend = backend_of_type[type(array)]
    if backend is not None and not backend.immutable:
        with contextlib.suppress(Exception):  # It is sparse, a compiler's stand-in, or of any library's subclass.
            native, origin = backend.admit(array)
            if origin.ordinal == device.ordinal and 0 not in native.shape:
                return backend.layout(native, origin).extent()
    return None


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low < merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged


def _watch(array: Any) -> tuple[Callable[[Any], object], Any, object] | None:
    """How to notice that a graph has gone stale, for an array that can make it so."""
    backend = backend_of_type[type(array)]
    read = None if backend is None else transforms_of(backend).baked_in(array)
    return None if read is None else (read, array, read(array))
