"""A function as an `nn.Module`."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch


class FunctionModule(torch.nn.Module):
    """Calls `function` with a list of its tensors first, for the outputs and the changed buffers by their position.

    `rebuild` gives the call that makes another like it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        tensors: Mapping[tuple[str, ...], Any],
        buffers: Container[int],
        rebuild: Callable[[list[Any]], tuple[Any, Any]],
    ) -> None:
        super().__init__()
        self._unidev_function, self._unidev_rebuild, self._unidev_paths = function, rebuild, []
        self._unidev_buffers = buffers
        for at, (path, tensor) in enumerate(tensors.items()):
            owner, names = self, []
            for key in path[:-1]:
                names.append(name := _free_name(owner, key, owner._modules))
                if name not in owner._modules:
                    owner.add_module(name, torch.nn.Module())
                owner = owner._modules[name]
            name = _free_name(owner, path[-1], {})
            if at in buffers:
                owner.register_buffer(name, tensor)
            else:
                owner.register_parameter(name, torch.nn.Parameter(tensor))
            self._unidev_paths.append((*names, name))

    def _tensors(self) -> list[Any]:
        tensors = []
        for path in self._unidev_paths:
            found = self
            for name in path:
                found = getattr(found, name)
            tensors.append(found)
        return tensors

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._tensors()
        # Autograd saves these, and the module's own may be written next.
        given = [each.clone() if at in self._unidev_buffers else each for at, each in enumerate(tensors)]
        outputs, changed = self._unidev_function(given, args, kwargs)
        for at, value in changed.items():
            _update(tensors[at], value.detach())
        return outputs

    def __reduce__(self) -> Any:
        state = {name: value for name, value in vars(self).items() if not name.startswith(("_unidev", "_compiled"))}
        return *self._unidev_rebuild([tensor.detach() for tensor in self._tensors()]), state


def _update(buffer: Any, value: Any) -> None:
    """Within a backward pass, `checkpoint` runs a module again. A random state that has moved on would change it."""
    is_fixed = not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active()
        or (torch._C._current_graph_task_id() != -1 and not buffer.is_floating_point())
    )
    if not is_fixed:
        buffer.detach().copy_(value)
    elif (torch.func.debug_unwrap(value) != torch.func.debug_unwrap(buffer)).any():
        raise RuntimeError(
            "this model changes its state, as dropout and BatchNorm do in training, which cannot be kept under "
            "torch.func or torch.utils.checkpoint; put the model in eval mode, or use JAX's own transform inside it"
        )


def _free_name(owner: Any, name: str, reusable: Mapping[str, Any]) -> str:
    """A tree may have a key such as "train" or "bias.0", which a module cannot."""
    name = name.replace(".", "_") or "_"
    while hasattr(owner, name) and name not in reusable:
        name += "_"
    return name
