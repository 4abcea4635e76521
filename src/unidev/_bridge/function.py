"""A decorated function, and the conventions by which its body, `returns` and rules are called."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unidev._backends.protocol.transforms import Spec
from unidev._bridge import templates
from unidev._bridge.targets import BodyTarget
from unidev._core.dtypes import as_dtype
from unidev._core.plan import checked_copy
from unidev._exchange.casts import DTypeRule

_Kind = inspect.Parameter
_BY_NAME = (_Kind.POSITIONAL_OR_KEYWORD, _Kind.KEYWORD_ONLY)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # Many compiled functions have none.
        return inspect.signature(lambda *args, **kwargs: None)


@dataclass(frozen=True)
class Options:
    """The keywords of `runs_on`."""

    returns: Callable[..., Any] | None = None
    vjp: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    vmap: str | None = None
    linear: bool = False
    dtype: Any = None
    copy: bool | None = None
    replay: bool = False

    def __post_init__(self) -> None:
        for name in ("returns", "vjp", "jvp"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name}= is a function, not a {type(value).__name__}; write {name}=lambda ...: ...")
        if self.vmap not in (None, "batched", "sequential"):
            raise ValueError(f"vmap= is 'batched', 'sequential' or None, not {self.vmap!r}")
        for name in ("linear", "replay"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name}= is True or False, not {value!r}")
        checked_copy(self.copy)
        DTypeRule(self.dtype)


class Function:
    """A body that `is_pure` closes over nothing that can change."""

    # Whether nothing else can reach the memory of the body's results.
    gives_new_arrays = False

    def __init__(self, body: Callable[..., Any], target: BodyTarget, options: Options, is_pure: bool = False) -> None:
        self.body, self.target, self.is_pure = body, target, is_pure
        self.returns = returns = options.returns
        self.vjp, self.jvp, self.vmap, self.linear = options.vjp, options.jvp, options.vmap, options.linear
        self.dtype, self.copy = DTypeRule(options.dtype), checked_copy(options.copy)
        # For `closures.History`.
        self.scratch: dict[Any, set[Any]] = {}
        # For `replay`, which keeps its captures here.
        self.replay = options.replay
        self.replays: object = None
        self.name: str = getattr(getattr(body, "func", body), "__name__", type(body).__name__)
        self._signature = _signature(body)
        self._returns_signature = None if returns is None else _signature(returns)
        self._rule_parameters = {
            name: list(_signature(rule).parameters.values())[3:]
            for name, rule in (("vjp", self.vjp), ("jvp", self.jvp))
            if rule is not None
        }
        out = self._signature.parameters.get("out")
        self.has_out = out is not None and out.kind in _BY_NAME
        self.needs_out = self.has_out and out is not None and out.default is out.empty
        if self.needs_out and returns is None:
            raise TypeError(f"{self.name} takes `out`, so runs_on needs returns= to know which arrays to make for it")

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """Every argument but `out`, defaults included."""
        if self.has_out and "out" in kwargs:
            raise TypeError(f"{self.name}() gets `out` from runs_on, not from its caller; use what it returns")
        try:
            bound = self._signature.bind(*args, **kwargs, **({"out": None} if self.has_out else {}))
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        if self.has_out:
            del bound.arguments["out"]
        return bound

    def declare(self, bound: inspect.BoundArguments, specs: Sequence[Spec]) -> tuple[Any, list[Spec]]:
        """The template of the results that `returns` declares for a template of arguments, and their specs."""
        assert self.returns is not None
        args, kwargs = bound.args, bound.kwargs
        if not self._returns_takes(args, kwargs):
            args, kwargs = array_arguments(bound), {}
        try:
            return templates.cut_out(
                self.returns(*templates.fill(args, specs), **templates.fill(kwargs, specs)), self._as_spec
            )
        except Exception as error:
            error.add_note(f"This came from the returns= of {self.name}, which is given only shapes and dtypes.")
            raise

    def _returns_takes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether `returns` spells out all of the body's parameters, and not only those that hold arrays."""
        signature = self._returns_signature
        assert signature is not None
        own = list(signature.parameters.values())
        # With `*rest` it takes any number, so there the name of its first parameter tells.
        if any(one.kind is _Kind.VAR_POSITIONAL for one in own) and (
            own[0].kind is _Kind.VAR_POSITIONAL or own[0].name != next(iter(self._signature.parameters), None)
        ):
            return False
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _as_spec(self, declared: Any) -> Spec:
        if not (hasattr(declared, "shape") and hasattr(declared, "dtype")):
            raise TypeError(
                f"the returns= of {self.name} gave {declared!r} where an object with shape and dtype belongs, "
                "such as one of its arguments or types.SimpleNamespace(shape=..., dtype=...)"
            )
        shape = tuple(map(operator.index, declared.shape))
        if any(length < 0 for length in shape):
            raise ValueError(f"the returns= of {self.name} gave the shape {shape}, which has a negative length")
        return Spec(shape, as_dtype(declared.dtype))

    def rule_keywords(self, rule: str, bound: inspect.BoundArguments) -> dict[str, Any]:
        """The arguments that "vjp" or "jvp" asks for by name, after its three own."""
        named, asked = {**bound.arguments, **bound.kwargs}, self._rule_parameters[rule]
        return {one.name: named[one.name] for one in asked if one.kind in _BY_NAME and one.name in named}


def array_arguments(bound: inspect.BoundArguments) -> tuple[Any, ...]:
    """The arguments that are arrays or hold some, in the order of the parameters."""
    return tuple(value for value in (*bound.args, *bound.kwargs.values()) if templates.slots(value))
