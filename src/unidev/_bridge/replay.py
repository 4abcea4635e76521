"""`replay=True`: which capture serves a call, and when to make one."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.graphs import Graphs, graphs_of
from unidev._backends.protocol.transforms import Spec
from unidev._backends.registry import backend_of_type
from unidev._bridge import templates
from unidev._bridge.call import Call, spec_of
from unidev._bridge.capture import Capture, Work, lock
from unidev._bridge.closures import arrays_under, objects_under
from unidev._bridge.operation import Operation
from unidev._core.cuda.graphs import NotCapturableError
from unidev._core.cuda.streams import Stream, is_capturing
from unidev._exchange.wrapper import Wrapper

MOST_CAPTURES = 32
_MOST_SIGNATURES = 1024
# How often one signature is captured, or found still to be setting itself up, before it runs unreplayed for good.
_ATTEMPTS = 3
# How often a new signature must come to push another out. A number that differs on each call would be captured on each.
_PATIENCE = 2

_log = logging.getLogger("unidev")


class Task(NamedTuple):
    """A call or a step of one. `run` does it in the usual way, and `work` is what a capture records."""

    call: Call
    role: Hashable
    run: Callable[[], list[Any]]
    work: Work
    # Whether the caller sees writes to the inputs, and whether a derivative runs the body again.
    writes_back: bool = False
    is_repeated: bool = False


class _Known(NamedTuple):
    capture: Capture
    lessons: tuple[Any, ...]


class _Cache:
    def __init__(self) -> None:
        # The least recently used comes first.
        self.known: dict[Hashable, _Known] = {}
        self.attempts: dict[Hashable, int] = {}


def _cache_of(call: Call) -> _Cache:
    call.function.replays = cache = call.function.replays or _Cache()
    assert isinstance(cache, _Cache)
    return cache


def _signature(call: Call, role: Hashable, specs: Sequence[Spec], device: BackendDevice) -> Hashable | None:
    graphs = graphs_of(device)
    if graphs is None or not call.target.is_native_to(device.backend) or is_capturing(device.current_stream()):
        return None
    key = role, tuple(specs), device, graphs.settings(), call.structure
    try:
        hash(key)
    except TypeError:  # An argument has no hash.
        return None
    return key


def replayed(task: Task, arrays: Sequence[Any], device: BackendDevice) -> tuple[list[Any], bool]:
    """The results of `task` for `arrays`, and whether it has a capture."""
    call, backend = task.call, device.backend
    specs = [spec_of(array, backend) for array in arrays]
    key = _signature(call, task.role, specs, device)
    if key is None or any(backend.admit(each)[1] is not device or call.transforms.follows(each) for each in arrays):
        return task.run(), False
    with lock:
        cache = _cache_of(call)
        known = cache.known.pop(key, None)
        if known is not None and known.capture.is_fresh():
            cache.known[key], capture = known, known.capture
            needs_gradient = not call.crosses and any(map(call.transforms.follows, _own(capture.outside, call)))
            if not (needs_gradient or (task.writes_back and capture.overlaps(arrays))):
                call.adopt(known.lessons)
                return capture.replay(arrays, task.writes_back), True
        elif _is_due(cache, key, call):
            return _run_and_capture(task, specs, device, cache, key), key in cache.known
    return task.run(), False


def _own(arrays: Sequence[Any], call: Call) -> list[Any]:
    return [array for array in arrays if backend_of_type[type(array)] is call.backend]


def _is_due(cache: _Cache, key: Hashable, call: Call) -> bool:
    if len(cache.attempts) >= _MOST_SIGNATURES:
        cache.attempts.clear()
    is_crowded = max(len(cache.known), len(cache.attempts)) >= MOST_CAPTURES
    made = cache.attempts.get(key, -_PATIENCE if is_crowded else 0)
    cache.attempts[key] = made + 1
    if made == _ATTEMPTS:
        _give_up(cache, key, call, "an array that it closes over keeps moving, or is on the host and keeps changing")
    return 0 <= made < _ATTEMPTS


def _give_up(cache: _Cache, key: Hashable, call: Call, reason: str) -> None:
    cache.attempts[key] = _ATTEMPTS + 1
    _log.warning("%s runs unreplayed, since it cannot be captured: %s", call.function.name, reason)


def _run_and_capture(task: Task, specs: Sequence[Spec], device: BackendDevice, cache: _Cache, key: Hashable) -> Any:
    """The usual run gives the results, and loads the kernels. A capture runs none, so a body's writes happen once."""
    call, graphs = task.call, graphs_of(device)
    assert graphs is not None
    roots = call.closure_roots([call.function.body, call.function.vjp, call.function.jvp])
    with graphs.on_this_thread():
        before = dict(arrays_under(roots))
        effects = functools.partial(_effects, call, graphs, device, _own(list(before.values()), call))
        effects_before, outputs = effects(), task.run()
        after, lessons = dict(arrays_under(roots)), call.lessons()
        is_settled = before.keys() == after.keys() and all(after[path] is array for path, array in before.items())
        if not is_settled and cache.attempts[key] < _ATTEMPTS:
            return outputs
        try:
            if not is_settled:
                raise NotCapturableError("it assigns new arrays to what it closes over")
            if task.is_repeated and effects() != effects_before:
                raise NotCapturableError("its gradient would draw other random numbers, or write to a weight again")
            closed_over = [item for _, item in objects_under(roots)]
            _check(call, closed_over, outputs, device)
            capture = Capture(task.work, specs, outputs, device, closed_over)
        except Exception as error:  # The body has just run well, so it is the capture that fails.
            _give_up(cache, key, call, repr(error.__context__ or error))
            return outputs
        finally:
            call.adopt(lessons)
    if len(cache.known) >= MOST_CAPTURES:
        oldest = next(iter(cache.known))
        del cache.known[oldest]
        cache.attempts.pop(oldest, None)
    cache.known[key] = _Known(capture, lessons)
    return outputs


def _effects(call: Call, graphs: Graphs, device: BackendDevice, closed_over: Sequence[Any]) -> object:
    return graphs.draws(device), call.transforms.counts_writes and call.transforms.count_writes(closed_over)


def _check(call: Call, closed_over: Sequence[Any], outputs: Sequence[Any], device: BackendDevice) -> None:
    if any(isinstance(item, Wrapper) for item in closed_over):
        raise NotCapturableError(
            "it closes over a UniArray, whose writes a replay cannot follow; pass that as an argument"
        )
    if any(device.backend.admit(output)[1] is not device for output in outputs) or any(
        arrays_under(templates.leaves(call.results))
    ):
        raise NotCapturableError("a result is on another device, or inside an object that is no tree")
    if any(map(call.transforms.follows, outputs)):
        raise NotCapturableError(f"{device.backend.name} takes the gradient of a weight that it closes over")


def find(
    operation: Operation, role: Hashable, inputs: Sequence[Spec], results: list[Spec], device: BackendDevice
) -> tuple[Capture | None, list[int]]:
    """A capture whose outputs are the `results` as they are, and the addresses of the constants."""
    call, constants, backend = operation.call, operation.constants_at[device], device.backend
    specs = [*inputs, *(spec_of(each, backend) for each in constants)]
    with lock, call.isolation():
        known = _cache_of(call).known.get(_signature(call, role, specs, device))
    capture = None if known is None else known.capture
    layouts = [backend.layout(each, device) for each in constants]
    fits = capture and capture.output_specs == results and all(each.is_row_major() for each in layouts)
    return capture if fits else None, [each.ptr for each in layouts]


class Shortcut:
    """Replays straight between a compiled computation's buffers, once `usual` has made a capture that `find` gives."""

    def __init__(
        self,
        usual: Callable[[Sequence[int], Any], None],
        find: Callable[[Any], tuple[Capture | None, list[int]]],
        arguments: int,
        stream: Stream,
    ) -> None:
        self._usual, self._find, self._arguments, self._stream = usual, find, arguments, stream
        self._capture: Callable[[], Capture | None] = lambda: None
        self._constants: list[int] = []

    def __call__(self, pointers: Sequence[int], memo: Any) -> None:
        """Hot path."""
        capture = self._capture()
        if capture is not None and (memo is None or not (memo.checks or memo.record)):
            with lock:
                if capture.is_fresh():
                    if self._constants:
                        pointers = [*pointers[: self._arguments], *self._constants, *pointers[self._arguments :]]
                    capture.replay_at(pointers, self._stream)
                    return
        del capture
        self._usual(pointers, memo)
        capture, self._constants = self._find(memo)
        if capture is not None:
            self._capture = weakref.ref(capture)
