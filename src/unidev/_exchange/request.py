"""The arguments of one call of `to` or `explain`, and what they mean for each array."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.registry import as_target, backend_named, backend_of_type, resolve_device
from unidev._core import trees
from unidev._core.cuda.release import release_finished
from unidev._core.dlpack import is_capsule
from unidev._core.dtypes import IS_SUPPORTED, DType, as_dtype
from unidev._core.errors import ExchangeError
from unidev._core.layout import Layout
from unidev._core.plan import Abilities, Plan, checked_copy, worst_of
from unidev._exchange.batches import Batch
from unidev._exchange.casts import DTypeRule
from unidev._exchange.foreign import admit_unreported, is_array
from unidev._exchange.handover import foresee, hand_over
from unidev._exchange.lending import await_download
from unidev._exchange.narrowing import hides_memory, require_integers_fit
from unidev._exchange.routes import has_reader, own_route, route_for, route_named, routes
from unidev._exchange.transfers import start_upload
from unidev._exchange.wrapper import Wrapper, unwrap, unwrap_announced, why_copied

_BYTE = np.dtype(np.uint8)


def needs_of(order: Any, device: BackendDevice) -> Abilities | None:
    """What `order=` leaves of a device's abilities, or None if it leaves all."""
    return None if _checked_order(order) is None else dataclasses.replace(device.abilities(), any_order=False)


def _checked_order(order: Any) -> Any:
    if order is not None and not (isinstance(order, str) and order.upper() == "C"):
        raise ValueError(f"order must be 'C', for row-major memory, or None, not {order!r}")
    return order


def preferred_backend(device: Any) -> Backend | None:
    name = None if device is None or route_named(device) else as_target(device).backend
    return None if name is None else backend_named(name)


def unwrap_for(x: Any, target: Any, copy: bool | None) -> tuple[Any, BackendDevice]:
    is_known = isinstance(x, Wrapper) or backend_of_type[type(x)] is not None
    return unwrap_announced(x, None if is_known else preferred_backend(target), copy)


def unplaced_if_unnamed(result: Any, origin: BackendDevice, device: BackendDevice, target: Any) -> Any:
    if not device.draws_work or origin.backend is device.backend or as_target(target).kind is not None:
        return result
    return device.backend.left_unplaced(result, device)


def is_single(x: Any) -> bool:
    """Whether `x` is handed over whole, and not looked into."""
    if backend_of_type[type(x)] is not None or type(x) in routes:
        return True
    return not isinstance(x, bytes) and is_array(x) and not is_forwarding_pytree(x)


def is_forwarding_pytree(x: Any) -> bool:
    """Whether `x` only shows the attributes of an array that it holds, as a Flax `Param` does."""
    forwards = hasattr(type(x), "__getattr__") and not hasattr(type(x), "__dlpack__") and not has_reader(x)
    return forwards and any(split(x) is not None for split in trees.registries)


def holds_numbers(leaf: Any) -> bool:
    """Whether a leaf of a tree is handed over. Strings, dates, records and random keys stay as they are."""
    if backend_of_type[type(leaf)] is None and not is_single(leaf):
        return False
    dtype = getattr(leaf, "dtype", None)
    if isinstance(dtype, np.dtype):
        return IS_SUPPORTED[dtype] or dtype.kind in "biufc" or dtype.isbuiltin == 2  # The last are ml_dtypes' others.
    return getattr(dtype, "kind", "f") in "biufc" and not str(getattr(dtype, "name", "")).startswith("key<")


def arrays_in(x: Any) -> tuple[trees.Tree, list[int]]:
    """A tree, and which of its leaves are to be handed over."""
    tree = trees.Tree(x, is_single)
    if tree.paths == [()]:
        if not is_array(x) and type(x) not in routes:
            raise TypeError(
                f"{type(x).__name__} is not an array or a tree of arrays; unidev.asarray makes an array from numbers "
                "and lists, and a model's state_dict() or a registered pytree is a tree"
            )
        return tree, [0]
    chosen = [index for index, leaf in enumerate(tree.leaves) if holds_numbers(leaf)]
    # Numbers among other things are settings, as in the state of an optimizer that has yet to step.
    kinds = set() if chosen else set(map(type, tree.leaves))
    if isinstance(x, dict | list | tuple) and kinds - {bool} and kinds <= {bool, int, float, complex}:
        raise TypeError(f"this {type(x).__name__} holds numbers but no array; unidev.asarray makes one of them")
    return tree, chosen


def for_each(tree: trees.Tree, indices: Sequence[int], action: Callable[[int], object], root: str = "x") -> None:
    """`action(index)` for each of these leaves. An error names the leaf."""
    index = 0
    try:
        for index in indices:
            action(index)
    except Exception as error:
        trees.name_path(error, root, tree.paths[index])
        raise


class Request:
    # False for `explain`, which must leave no error for later.
    will_cast = True

    def __init__(self, target: Any, dtype: Any, copy: Any, stream: Any, order: Any, non_blocking: bool = False) -> None:
        self.target, self.copy, self.stream, self.order = target, checked_copy(copy), stream, _checked_order(order)
        if route_named(target) is None:
            as_target(target)  # It is checked even if there is no array.
        self.non_blocking, self.rule = non_blocking, DTypeRule(dtype)

    def cast_of(self, native: Any, origin: BackendDevice) -> DType | None:
        if not self.rule:
            return None
        dtype = self.rule(origin.backend.dtype_of(native))
        if dtype is not None:
            require_integers_fit(native, origin, dtype, self.will_cast)
        return dtype

    def native_to(self, native: Any, origin: BackendDevice, private: bool = False) -> Any:
        device, dtype = resolve_device(self.target, origin), self.cast_of(native, origin)
        needs, copy = needs_of(self.order, device), self.copy
        if needs and origin.backend is device.backend and hides_memory(native, origin):
            # Its strides, in elements, still tell whether it is row-major.
            strides = indexing_of[origin.backend].strides(native)
            if Layout(0, tuple(native.shape), strides, _BYTE, None).is_row_major():
                needs = None
            elif copy is not False:
                needs, copy = None, True
        if self.non_blocking and origin.ordinal is None is not device.ordinal and self.copy is not False:
            can_start = not (origin.backend.is_traced(native) or origin.sharded)
            on = device.stream_for(self.stream)
            await_download(native, origin)
            if can_start and (result := start_upload(native, origin, device, dtype, on)) is not None:
                return result
        result = hand_over(native, origin, device, dtype, copy, self.stream, True, private=private, needs=needs)
        return unplaced_if_unnamed(result, origin, device, self.target)

    def single_to(self, x: Any) -> Any:
        route = route_for(x, self.target)
        if route is None:
            return self.native_to(*unwrap_for(x, self.target, self.copy))
        x, dtype = self._for_route(x)
        if self.order is not None and route is route_named(self.target) and type(x) not in routes:
            native, origin = unwrap(x)
            if foresee(native, origin, origin, needs=needs_of(self.order, origin)).action != "share":
                x = hand_over(native, origin, origin, None, self.copy, needs=needs_of(self.order, origin))
        return route.to(x, self.target, dtype=dtype, copy=self.copy, stream=self.stream)

    def _for_route(self, x: Any) -> tuple[Any, DType | None]:
        """`x`, taken in if that can be done only once, and the dtype that its values are cast to."""
        if not self.rule and self.order is None:
            return x, None
        if own_route(x) is not None:  # A container.
            values = x if hasattr(x, "dtype") else x.values
            return x, self.cast_of(*unwrap(values)) if isinstance(values, Wrapper) else self.rule(
                as_dtype(values.dtype)
            )
        native, origin = unwrap(x, None, self.copy)
        return native if is_capsule(x) else x, self.cast_of(native, origin)

    def leaves_to(self, tree: trees.Tree, indices: Sequence[int]) -> list[Any]:
        """All the leaves of `tree`, with these handed over. Leaves that are one array stay one."""
        results, target = list(tree.leaves), self.target
        first_seen: dict[Any, tuple[int, Any]] = {}
        repeats: list[tuple[int, int]] = []
        batches: dict[BackendDevice, Batch | None] = {}
        is_routed, casts = route_named(target) is not None, bool(self.rule)

        def take(index: int) -> None:
            leaf = results[index]
            identity: Hashable
            if is_routed or own_route(leaf) is not None:
                backend = None if own_route(leaf) else backend_of_type[type(leaf)]
                native, origin, identity = leaf, None, backend.identity(leaf) if backend else id(leaf)
            else:
                backend = backend_of_type[type(leaf)]
                native, origin = backend.admit(leaf) if backend else unwrap_for(leaf, target, self.copy)
                identity = origin.backend.identity(native)
            first = first_seen.setdefault(identity, (index, native))[0]
            if first != index:
                repeats.append((index, first))
            elif origin is None:
                results[index] = self.single_to(leaf)
            else:
                batch = batches[origin] if origin in batches else batches.setdefault(origin, self._batch_from(origin))
                if batch is None or not batch.add(index, native, self.cast_of(native, origin) if casts else None):
                    results[index] = self.native_to(native, origin)

        release_finished()
        for_each(tree, indices, take)
        for batch in filter(None, batches.values()):
            batch.finish(results)
        for index, first in repeats:
            # A leaf that is the target's already stays itself, with its own gradient.
            stays = results[first] is tree.leaves[first] and backend_of_type[type(results[index])] is not None
            if not stays:
                results[index] = results[first]
        return results

    def _batch_from(self, origin: BackendDevice) -> Batch | None:
        device = resolve_device(self.target, origin)
        on_one_gpu = origin.ordinal == device.ordinal is not None and not (origin.sharded or device.sharded)
        if not on_one_gpu or origin.backend is device.backend or (self.stream is not None and device.entry_stream):
            return None
        return Batch(origin, device, self.copy, device.stream_for(self.stream), needs_of(self.order, device))

    def plan_for_leaves(self, tree: trees.Tree, indices: Sequence[int]) -> Plan:
        """That of the one that fares worst."""
        plans = [(self.plan_for(tree.leaves[index]), tree.paths[index]) for index in indices]
        worst = worst_of(plan for plan, _ in plans)
        path = next((path for plan, path in plans if plan is worst), ())
        names_leaf = path and worst.action != "share"
        return Plan(worst.action, f"{trees.spelled('x', path)}: {worst.reason}" if names_leaf else worst.reason)

    def plan_for(self, x: Any) -> Plan:
        if is_capsule(x):
            raise TypeError("explain would use this DLPack capsule up; wrap it with unidev.from_dlpack first")
        route, copy = route_for(x, self.target), self.copy
        try:
            reason = why_copied(x, copy)
            if not isinstance(x, Wrapper) and own_route(x) is None and backend_of_type[type(x)] is None:
                x, _, reason = admit_unreported(x, preferred_backend(self.target), copy)
            if route is not None:
                plan = route.explain(x, self.target, dtype=self._for_route(x)[1], copy=copy)
                if plan.action == "share" and self.order is not None and own_route(x) is None:
                    native, origin = unwrap(x)
                    plan = foresee(native, origin, origin, None, copy, needs=needs_of(self.order, origin))
            else:
                native, origin = unwrap(x)
                device, dtype = resolve_device(self.target, origin), self.cast_of(native, origin)
                plan = foresee(native, origin, device, dtype, copy, True, needs_of(self.order, device))
        except ExchangeError as error:
            return Plan("refuse", str(error))
        return Plan("copy", reason) if reason and plan.action == "share" else plan
