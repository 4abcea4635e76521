"""One call of a bridged function: it runs now, or becomes a step of the framework that follows its arguments."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from unidev._array.array import UniArray
from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.transforms import transforms_of
from unidev._backends.registry import backend_of_type
from unidev._bridge import replay, templates
from unidev._bridge.call import Call, as_array
from unidev._bridge.eager import Source, caller_among, run_now
from unidev._bridge.function import Function
from unidev._bridge.operation import Operation
from unidev._bridge.steps import Body
from unidev._bridge.targets import converter_to_kind_of, target_of_array
from unidev._core.errors import ExchangeError
from unidev._exchange.handover import hand_over
from unidev._exchange.narrowing import require_integers_fit
from unidev._exchange.wrapper import unwrap, wrap


def call_in_own_framework(functions: Mapping[str, Function], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For the target "native". `functions` has the body for each target, by name."""
    leaves = templates.leaves((args, kwargs)).values()
    found = [(leaf, source) for leaf in leaves if (source := as_array(leaf, backend_of_type[type(leaf)]))]
    names, caller = {target_of_array(leaf) for leaf, _ in found}, caller_among([source for _, source in found])
    name = names.pop() if len(names) == 1 else None
    return call_function(functions[name or ("numpy" if caller is None else caller.backend.name)], args, kwargs)


def call_function(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    backend, passed = function.target.backend(), []

    def take(leaf: Any) -> Source | None:
        source = as_array(leaf, backend)
        if source is not None:
            passed.append(leaf)
        return source

    try:
        arguments, sources = templates.cut_out_of_arguments(args, kwargs, take)
    except Exception as error:
        error.add_note(f"This came from an argument of {function.name}, which runs on {function.target}.")
        raise
    caller, follower = caller_among(sources), _follower(function, sources)
    has_rules = function.vjp is not None or function.jvp is not None
    is_followed = follower is not None and (has_rules or not function.target.is_native_to(follower))
    # A call that is followed reads its arguments again later: when compiled code runs, or for the gradient.
    call = Call(
        function,
        templates.detached(arguments) if is_followed else arguments,
        None if caller is None else caller.backend,
    )
    call.is_followed = is_followed
    if follower is not None:
        sources = [_for_later(call, source, follower) for source in sources]
    if follower is None or not is_followed:
        forward = functools.partial(_replayed, call, sources) if function.replay else call.forward
        outputs = run_now(call, lambda arrays, device: call.narrowed(forward(arrays, device)), sources, caller)
    else:
        own = [native for native, device in sources if device.backend is follower]
        outputs = transforms_of(follower).follow(Body(Operation(call, sources, follower)), own)
    if UniArray in map(type, passed):
        outputs = [wrap(*unwrap(output)) for output in outputs]
    elif passed and backend_of_type[type(passed[0])] is None:
        outputs = list(map(converter_to_kind_of(passed), outputs))
    return templates.fill(call.results, outputs)


def _replayed(call: Call, sources: list[Source], arrays: Sequence[Any], device: BackendDevice) -> list[Any]:
    task = replay.Task(
        call,
        None,
        lambda: call.forward(arrays, device),
        lambda inputs, out: call.forward(inputs, device, out if call.fills_out else ()),
        writes_back=call.function.copy is None and not all(origin.backend.immutable for _, origin in sources),
    )
    return replay.replayed(task, arrays, device)[0]


def _follower(function: Function, sources: list[Source]) -> Backend | None:
    followers = {device.backend for native, device in sources if transforms_of(device.backend).follows(native)}
    if not followers:
        return None
    if len(followers) > 1:
        raise ExchangeError(
            f"{function.name} is given both a JAX tracer and a tensor that needs a gradient, and only one framework "
            "can follow a call; detach() the tensor, or pass its values as a JAX array"
        )
    return followers.pop()


def _for_later(call: Call, source: Source, follower: Backend) -> Source:
    """A trace and autograd keep their constants, and cannot see another framework change them."""
    native, device = source
    # A JAX body may lack the dtype that an argument is cast from, so that cast comes before the hand-over.
    dtype = (
        call.function.dtype(device.backend.dtype_of(native)) if call.is_followed and call.backend.immutable else None
    )
    if dtype is not None:
        require_integers_fit(native, device, dtype)
    if device.backend is not follower:
        return hand_over(native, device, device, dtype, copy=True), device
    return source if dtype is None else (device.backend.copy(native, dtype, device), device)
