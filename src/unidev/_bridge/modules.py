"""`as_jax` and `as_torch`: a whole model in the other framework."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unidev._backends.protocol.transforms import Spec
from unidev._backends.registry import backend_named
from unidev._bridge import templates
from unidev._bridge.caches import Caches
from unidev._bridge.call import as_array, spec_of
from unidev._bridge.closures import arrays_under
from unidev._bridge.decorator import runs_on
from unidev._bridge.dispatch import call_function
from unidev._bridge.function import Function, Options
from unidev._bridge.targets import body_target
from unidev._core import trees
from unidev._core.dtypes import NARROWER, SIGNED
from unidev._exchange.to import to

_MOST_SIGNATURES = 32
_INT32, _INT64 = SIGNED[2:]


def as_jax(module: Any, *, replay: bool = False) -> tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]:
    """Turn a `torch.nn.Module` into `apply, params, state`, for JAX to transform and Optax to train.

    `params` and `state` are dicts of JAX arrays: copies of the module's parameters and buffers, under its own names.
    `apply(params, state, *args, key=None, **kwargs)` is pure, and returns the module's outputs and the new state.
    The module is never changed. Whether it is in `train()` or `eval()` mode is read when `apply` is called or traced.

    A module that draws random numbers, as dropout does, needs a JAX random `key`. Tied weights have one entry, under
    the first of their names. A parameter that needs no gradient in torch gets zeros.
    `replay` is as in `runs_on`; the weights are arguments, and a change of mode captures anew.
    """
    backend_named("torch"), backend_named("jax")
    model = _Model(module, Options(copy=True, replay=replay))

    def apply(
        params: Mapping[str, Any], state: Mapping[str, Any], /, *args: Any, key: Any = None, **kwargs: Any
    ) -> Any:
        return model.apply(params, state, args, kwargs, key)

    return apply, _for_jax(model.module.parameters), _for_jax(model.module.buffers)


def _for_jax(tensors: Mapping[str, Any]) -> dict[str, Any]:
    from unidev._backends.jax.models import has_x64

    arrays = {}
    for name, tensor in tensors.items():
        # Only on the host are 64-bit values checked to fit, and BatchNorm counts its batches in one.
        is_wide = backend_named("torch").dtype_of(tensor) in NARROWER and not has_x64()
        try:
            arrays[name] = to(tensor.detach().cpu() if is_wide else tensor.detach(), "jax", copy=True)
        except Exception as error:
            trees.name_path(error, "module", (name,))
            raise
    return arrays


class _Signature(NamedTuple):
    """What a module gives for arguments of one structure, shape and dtype."""

    function: Function
    outputs: Any
    draws: bool


class _Model:
    def __init__(self, module: Any, options: Options) -> None:
        from unidev._backends.torch.modules import Stateless

        self.module = Stateless(module, lambda root: (array for _, array in arrays_under({"module": root})), Caches())
        self._name, self._options = type(module).__name__, options
        self._names = [*self.module.parameters, *self.module.buffers]
        self._signatures: dict[Any, _Signature] = {}

    def apply(self, params: Mapping[str, Any], state: Mapping[str, Any], args: Any, kwargs: Any, key: Any) -> Any:
        from unidev._backends.jax import models

        module = self.module
        _check_names("params", params, module.parameters)
        _check_names("state", state, module.buffers)
        weights = [
            params[name] if own.requires_grad else models.stop_gradient(params[name])
            for name, own in module.parameters.items()
        ]
        arguments, inputs = templates.cut_out(
            (args, kwargs), lambda leaf: None if as_array(leaf, None) is None else leaf
        )
        arrays = [*map(_as_jit_takes, inputs), *weights, *(state[name] for name in module.buffers)]
        signature = self._signature(templates.detached(arguments), tuple(map(_spec, arrays)), models.has_x64())
        if signature.draws and key is None:
            raise TypeError(
                f"{self._name} draws random numbers, as dropout does in train() mode; "
                "give apply a key=, or call eval() on the module"
            )
        words = None if key is None else models.key_words(key)
        outputs, buffers = call_function(signature.function, (arrays, words), {})
        new_state = dict(zip(module.buffers, map(models.stop_gradient, buffers), strict=True))
        return templates.fill(signature.outputs, outputs), new_state

    def _signature(self, arguments: Any, specs: tuple[Spec, ...], x64: bool) -> _Signature:
        mode = self.module.mode()
        key = mode, specs, x64, templates.structure(arguments)
        try:
            known = self._signatures.get(key)
        except TypeError:  # An argument has no hash.
            return self._probed(arguments, specs, mode, x64)
        if known is None:
            if len(self._signatures) >= _MOST_SIGNATURES:
                self._signatures.clear()
            known = self._signatures[key] = self._probed(arguments, specs, mode, x64)
        return known

    def _probed(self, arguments: Any, specs: Sequence[Spec], mode: Sequence[bool], x64: bool) -> _Signature:
        from unidev._backends.jax import models
        from unidev._backends.torch import modules

        count = len(specs) - len(self._names)

        def run(tensors: Sequence[Any], seed: Any = None) -> tuple[Any, list[Any], list[Any]]:
            # Each framework's default integer stands for the other's, as torch wants for labels and indices.
            inputs = [
                modules.in_dtype(tensor, Spec((), _INT64)) if spec.dtype == _INT32 and not x64 else tensor
                for tensor, spec in zip(tensors[:count], specs, strict=False)
            ]
            own = dict(zip(self._names, tensors[count:], strict=True))
            outputs, buffers = self.module.run(mode, own, seed, *templates.fill(arguments, inputs))
            template, found = templates.cut_out(outputs, lambda leaf: leaf if modules.spec_of(leaf) else None)
            state = zip(self.module.buffers, specs[len(specs) - len(buffers) :], strict=True)
            return template, found, [modules.in_dtype(buffers[name], spec) for name, spec in state]

        try:
            (template, *results), draws = self.module.probe(run, specs, templates.leaves(arguments).values())
        except Exception as error:
            error.add_note(f"This came from {self._name}, which as_jax runs on made-up values to learn its shapes.")
            raise
        declared = [[Spec(each.shape, models.held_dtype(each.dtype)) for each in map(_spec, part)] for part in results]
        plain = _plain_values(template)

        def body(tensors: Sequence[Any], seed: Any) -> Any:
            template, *results = run(tensors, seed)
            if _plain_values(template) != plain:
                raise ValueError(f"{self._name} gives Python values that depend on its tensors; return tensors instead")
            return results

        body.__name__ = self._name
        options = dataclasses.replace(self._options, returns=lambda *_: declared)
        function = Function(body, body_target("torch"), options, is_pure=True)
        return _Signature(function, _for_results(template, models.make_returnable), draws)


def _as_jit_takes(array: Any) -> Any:
    """With x64 off, NumPy's float64 is float32 to a JAX function."""
    from unidev._backends.jax.models import held_dtype

    is_float = type(array) is np.ndarray and array.dtype.kind in "fc"
    return array.astype(held_dtype(array.dtype), copy=False) if is_float else array


def _spec(array: Any) -> Spec:
    native, device = as_array(array, None) or (None, None)
    if device is None:
        raise TypeError(f"params and state hold arrays, not a {type(array).__name__}")
    return spec_of(native, device.backend)


def _check_names(what: str, given: Any, own: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"apply takes params and state first, as as_jax gave them; {what} is a {type(given).__name__}")
    if given.keys() != own.keys():
        missing, extra = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise ValueError(f"{what} must have the module's own names; it lacks {missing}, and has {extra} besides")


def _plain_values(template: Any) -> dict[trees.Path, str]:
    leaves = templates.leaves(template).items()
    return {path: repr(leaf) for path, leaf in leaves if isinstance(leaf, int | float | complex | str)}


def _for_results(template: Any, register: Callable[[Any], None]) -> Any:
    """None takes the place of an object that holds tensors and is no tree, since those are the made-up ones."""

    def is_leaf(item: Any) -> bool:
        register(item)
        return type(item) is templates.Slot

    tree = trees.Tree(template, is_leaf)
    return tree.rebuilt([None if any(True for _ in arrays_under({"": leaf})) else leaf for leaf in tree.leaves])


def as_torch(function: Callable[..., Any], params: Any) -> Any:
    """Turn a JAX function into a `torch.nn.Module` that calls `function(params, *args, **kwargs)`.

    `params` is any tree, such as Flax's variables or an Equinox model. The module owns copies of its arrays, named by
    their paths: floating-point ones as parameters, and others and Flax's statistics as buffers. What `function` assigns
    to a buffer is kept. Other leaves are passed as they are.
    """
    if not callable(function):
        raise TypeError(f"as_torch takes a function and then its parameters, not a {type(function).__name__} first")
    jax, _ = backend_named("jax"), backend_named("torch")
    from unidev._backends.jax.models import rebuilt
    from unidev._backends.torch.function_module import FunctionModule

    _refuse_shared_variables(params)
    template, arrays = templates.cut_out(params, lambda leaf: None if as_array(leaf, jax) is None else leaf)
    template = templates.detached(template)
    paths = [tuple(map(str, path)) or ("params",) for path in templates.slots(template)]
    if len(set(paths)) != len(paths):
        raise ValueError("two keys of params read alike, as 0 and '0' do, so they cannot name a module's parameters")

    tensors = [to(array, "torch", copy=True) for array in arrays]
    state = _state_in(template)
    buffers = {
        at: path
        for path, at in templates.slots(template).items()
        if at in state or not (tensors[at].is_floating_point() or tensors[at].is_complex())
    }

    def body(tensors: Sequence[Any], args: Any, kwargs: Any) -> Any:
        model = templates.fill(template, tensors)
        model = rebuilt(model) if state else model  # NNX changes only variables that this trace has made.
        outputs = function(model, *args, **kwargs)
        now = templates.leaves(model) if buffers else {}
        return outputs, {at: now[path] for at, path in buffers.items() if now.get(path, tensors[at]) is not tensors[at]}

    body.__name__ = getattr(function, "__name__", type(function).__name__)
    remake = functools.partial(_remaking, function, template)
    return FunctionModule(runs_on("jax")(body), dict(zip(paths, tensors, strict=True)), buffers, remake)


def _is_nnx(item: Any, kind: str) -> bool:
    return isinstance(item, getattr(sys.modules.get("flax.nnx"), kind, ()))


def _refuse_shared_variables(params: Any) -> None:
    """An NNX model is a graph, and as a tree it would have each of these twice."""
    leaves = trees.Tree(params, lambda item: _is_nnx(item, "Variable")).leaves
    variables = [id(leaf) for leaf in leaves if _is_nnx(leaf, "Variable")]
    if len(set(variables)) < len(variables):
        raise ValueError(
            "this NNX model has one variable in two places; give as_torch the state from nnx.split, "
            "and call nnx.merge in the function"
        )


def _state_in(template: Any) -> set[int]:
    """The slots that no optimizer must train: Linen's `batch_stats`, and NNX's variables other than `Param`."""

    def is_state(item: Any) -> bool:
        return _is_nnx(item, "Variable") and not _is_nnx(item, "Param")

    tree = trees.Tree(template, is_state)
    found = zip(tree.paths, tree.leaves, strict=True)
    return set(
        templates.slots([leaf for path, leaf in found if path[:1] == ("batch_stats",) or is_state(leaf)]).values()
    )


def _remaking(function: Callable[..., Any], template: Any, tensors: list[Any]) -> tuple[Any, Any]:
    return sys.modules["unidev"].as_torch, (function, templates.fill(template, tensors))
