"""An `nn.Module` as a function of its tensors."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from unidev._backends.protocol.transforms import Spec
from unidev._backends.torch.attributes import Attributes, Snapshot, restore
from unidev._backends.torch.memory import FROM_TORCH, TO_TORCH
from unidev._backends.torch.transforms import module_runs
from unidev._core import runtime

# Generators belong to the process, and so may a module that could not be copied.
_lock = threading.RLock()
_WRITES = "this module writes to a tensor that is a plain attribute; give that to register_buffer, to make it state"
_CHANGES_ARGUMENT = (
    "this module changes an argument that is no tree, such as a transformers cache; "
    "apply is pure, so pass tensors in a tuple or a dict, and return the new ones"
)


class Stateless:
    """Runs a module on other tensors than its own.

    `arrays_of` gives the arrays that an object leads to, and `caches` is a new `_bridge.caches.Caches`.
    """

    def __init__(self, module: Any, arrays_of: Callable[[Any], Iterable[Any]], caches: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"as_jax takes a torch.nn.Module, not a {type(module).__name__}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise TypeError("as_jax cannot take TorchScript; give it the module as it was before torch.jit")
        self.parameters, self.buffers = dict(module.named_parameters()), dict(module.named_buffers())
        tensors = {**self.parameters, **self.buffers}
        if any(map(torch.nn.parameter.is_lazy, tensors.values())):
            raise ValueError("this module has lazy parameters; call it once before as_jax, so that they get shapes")
        self._originals, self._dtypes = list(module.modules()), {name: each.dtype for name, each in tensors.items()}
        self._device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        names = {id(tensor): name for name, tensor in tensors.items()}
        recurrent = [part for part in self._originals if isinstance(part, torch.nn.RNNBase)]
        self._recurrent = {names[id(weight)] for part in recurrent for weight in part.parameters()}
        for attempt in (_replica(module), module):
            self._module, self._parts = attempt, list(attempt.modules())
            # A tied tensor has one name and several slots.
            self._slots = [
                (table, key, names[id(tensor)])
                for part in self._parts
                for table in (part._parameters, part._buffers)
                for key, tensor in table.items()
                if tensor is not None
            ]
            if attempt is module:
                break
            self._fill(dict.fromkeys(tensors))
            if not any(id(array) in names for array in arrays_of(attempt)):
                break  # Otherwise a closure leads back to the original, whose own tensors must then make way.
        self._attributes, self._caches = Attributes(self._parts, tensors.values()), caches

    def _fill(self, tensors: Mapping[str, Any]) -> None:
        for table, key, name in self._slots:
            table[key] = tensors[name]
        for part in self._parts:
            if isinstance(part, torch.nn.RNNBase):  # It packs its list of weights anew if that seems to have changed.
                part._flat_weights = [part._parameters.get(name) for name in part._flat_weights_names]
                part._flat_weight_refs = [_another] * len(part._flat_weights)

    def mode(self) -> tuple[bool, ...]:
        with _lock:
            return tuple(part.training for part in self._originals)

    def run(
        self, mode: Sequence[bool], tensors: Mapping[str, Any], seed: Any, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, Any]]:
        """The module's outputs and its buffers afterwards. It may write to `tensors`."""
        tensors = {name: _widened(tensor, self._dtypes[name]) for name, tensor in tensors.items()}
        # For cuDNN an RNN moves its weights into one block, in place. That would spoil the gradient of a view.
        tensors |= {name: tensors[name].clone() for name in self._recurrent}
        seeded = contextlib.nullcontext() if seed is None else self._seeded(_number(seed), seed.device)
        with self._holding(mode, tensors), seeded:
            outputs = self._module(*args, **kwargs)
            if (runs := module_runs.get()) is not None:
                left = self._attributes.snapshot()
                runs.append(lambda is_known: self._holding(mode, tensors if is_known else dict.fromkeys(tensors), left))
            return outputs, {name: table[key] for table, key, name in self._slots if name in self.buffers}

    @contextlib.contextmanager
    def _holding(
        self, mode: Sequence[bool], tensors: Mapping[str, Any], left: Snapshot | None = None
    ) -> Iterator[None]:
        """What a run assigns to the module is undone, or a later run would see values that `probe` made up."""
        with _lock:
            before, own = self._attributes.snapshot(), {name: table[key] for table, key, name in self._slots}
            try:
                self._caches.clear()  # Of what the user's own calls have left.
                restore(left or ([], []))
                self._set(mode, tensors)
                yield
            finally:
                self._fill(own)  # A snapshot leaves out a very long table.
                restore(before)
                self._caches.clear()

    def _set(self, mode: Sequence[bool], tensors: Mapping[str, Any]) -> None:
        for part, is_training in zip(self._parts, mode, strict=True):
            vars(part)["training"] = is_training
            if isinstance(part, torch.nn.TransformerEncoder):  # With gradients off it would give zeros for the padding.
                vars(part)["use_nested_tensor"] = False
        self._fill(tensors)

    def probe(self, run: Callable[[list[Any]], Any], specs: Sequence[Spec], others: Iterable[Any]) -> tuple[Any, bool]:
        """What `run` gives for made-up tensors, and whether it draws random numbers. `others` are its other arguments.

        Tensors without values would do for fewer modules, and could not tell the second.
        """

        def made_up(value: int) -> tuple[Any, bool]:
            tensors = [torch.full(spec.shape, value, dtype=TO_TORCH[spec.dtype], device=self._device) for spec in specs]
            with torch.inference_mode(False), torch.no_grad(), self._seeded(0, self._device) as generators:
                before = [each.get_state() for each in generators]
                return run(tensors), not all(map(torch.equal, before, (each.get_state() for each in generators)))

        def attempt(value: int) -> Any:
            return self._caches.learn(lambda: made_up(value), self._parts)

        with _lock:
            # A module that could not be copied may have changed.
            self._attributes = Attributes(self._parts, (*self._module.parameters(), *self._module.buffers()))
            with self._attributes.refusing_changes(_WRITES), Attributes(others).refusing_changes(_CHANGES_ARGUMENT):
                try:
                    value, (results, draws) = 0, attempt(0)
                except Exception:  # Zero is a safe index, but no length and no divisor.
                    value, (results, draws) = 1, attempt(1)
                return results, draws and attempt(value)[1]  # Another thread may have drawn them.

    @contextlib.contextmanager
    def _seeded(self, seed: int, device: Any) -> Iterator[Any]:
        """Yields the generators of the host, of `device` and of the module. Afterwards they go on where they were."""
        generators = [torch.default_generator, *self._attributes.generators]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        with torch._C._DisableFuncTorch():
            states = [generator.get_state() for generator in generators]
        try:
            for at, generator in enumerate(generators):
                generator.manual_seed((seed + at) % 2**64)
            yield generators
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _another() -> object:
    """In place of a weak reference that must match no weight."""
    return object()


def _replica(module: Any) -> Any:
    """A copy on the same tensors, so that no other thread sees the module with foreign ones. Or else the module."""
    tensors = {
        id(value): value
        for part in module.modules()
        for table in (part._parameters, part._buffers, vars(part))
        for value in table.values()
        if isinstance(value, torch.Tensor)
    }
    try:
        replica = copy.deepcopy(module, dict(tensors))
    except Exception:  # It holds a lock or a handle, say.
        return module
    shares = all(id(tensor) in tensors for tensor in (*replica.parameters(), *replica.buffers()))
    return replica if shares else module


def _widened(tensor: Any, dtype: Any) -> Any:
    return tensor.to(dtype) if (tensor.dtype, dtype) == (torch.int32, torch.int64) else tensor


def in_dtype(tensor: Any, spec: Spec) -> Any:
    return tensor.to(TO_TORCH[spec.dtype])


def spec_of(tensor: Any) -> Spec | None:
    return Spec(tuple(tensor.shape), FROM_TORCH[tensor.dtype]) if isinstance(tensor, torch.Tensor) else None


def _number(key: Any) -> int:
    if key.is_cuda:
        runtime.report("host wait", 0, "a random key is read, since torch seeds its generators from the host")
    number = 0
    for at, word in enumerate(key.to(torch.int64).tolist()):
        number = (number * 0x9E3779B97F4A7C15 + (word + at + 1) * 0xBF58476D1CE4E5B9) % 2**64
    return number ^ number >> 32  # The CPU's generator uses only the low half.
