"""Steers torch's tracers, above all `torch.compile`'s, through their private parts. It does not import torch."""

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from unidev._core.hooks import after_import


class Uncompiled:
    """Compiled code leaves its graph for `call`, and compiles nothing that it calls: the tracer cannot follow JAX."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.call = function
        after_import("torch._dynamo", "runs_on under torch.compile", self._disable)

    def _disable(self) -> None:
        self.call = sys.modules["torch"].compiler.disable(self.call)


# Not a dict, which the tracer would read once, and so miss what is added during a trace.
_bodies = SimpleNamespace()


def _forwarder(*args: Any, **kwargs: Any) -> Any:
    return _bodies.label(*args, **kwargs)


def trace_instead(original: Any, stand_in: Callable[..., Any]) -> None:
    """Unlike `substitute_in_graph`, this reaches methods and closures. No call outside a trace pays for it."""
    # The tracer would look for the closure of a method's stand-in on the original, so the one that it gets has none.
    label = f"body_{len(vars(_bodies))}"
    setattr(_bodies, label, stand_in)
    names = tuple(label if name == "label" else name for name in _forwarder.__code__.co_names)
    original._torchdynamo_inline = FunctionType(_forwarder.__code__.replace(co_names=names), globals())


def skip_frames(*functions: Any) -> None:
    """Keep the tracer from compiling these by themselves, after a graph break."""
    for function in functions:
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def leave_uncompiled(module: ModuleType) -> None:
    """After a graph break, the tracer compiles each function that is called. Not this module's, nor their callees."""
    from torch._C._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    members = [*vars(module).values()]
    members += [method for member in members if isinstance(member, type) for method in vars(member).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isroutine(member)]
    codes = [each.__code__ for each in functions if getattr(each, "__globals__", None) is vars(module)]
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if type(inner) is CodeType]
        set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def is_recording(tensor: Any = None) -> bool:
    """Whether `make_fx` or `torch.jit.trace` is at work, and may be following `tensor` if one is given. Hot path."""
    torch = sys.modules["torch"]
    if torch._C._is_tracing():
        return True
    fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if fx is None or not torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        return False
    mode = fx.get_proxy_mode()  # It may be torch.export's, on another thread.
    return mode is not None and (tensor is None or fx.has_proxy_slot(tensor, mode.tracer))


def require_no_recording(tensor: Any = None) -> None:
    if is_recording(tensor):
        raise RuntimeError(
            "torch.jit.trace, make_fx and torch.func.linearize record only torch's own operations, and would miss "
            "another framework's; use torch.compile or torch.func.jvp"
        )


def follow_all_operators(cls: type) -> None:
    """The tracer follows every operator into a Python class but `@` and `~`. It asks these once all else has failed."""
    from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

    def call(tracer: Any, operand: Any, name: str, *others: Any) -> Any:
        is_ours = isinstance(operand, UserDefinedObjectVariable) and type(operand.value) is cls
        return operand.call_method(tracer, name, list(others), {}) if is_ours else None

    def call_matmul(self: Any, tracer: Any, left: Any, right: Any) -> Any:
        return call(tracer, left, "__matmul__", right) or call(tracer, right, "__rmatmul__", left)

    def call_invert(self: Any, tracer: Any, operand: Any) -> Any:
        return call(tracer, operand, "__invert__")

    for handler in (call_matmul, call_invert):
        if not hasattr(BuiltinVariable, handler.__name__):
            setattr(BuiltinVariable, handler.__name__, handler)
