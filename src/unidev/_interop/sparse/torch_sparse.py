"""torch's sparse tensors."""

import warnings
from typing import Any

import torch

from unidev._core.dtypes import DType
from unidev._interop.sparse.parts import Format, Parts, other_format

_FORMATS: dict[Any, Format] = {torch.sparse_coo: "coo", torch.sparse_csr: "csr", torch.sparse_csc: "csc"}


class Torch:
    FORMATS = tuple(_FORMATS.values())
    STACKS_ALONG: int | None = 0

    def __init__(self) -> None:
        # torch says once that CSR is in beta, and 2.11 that checks are "implicitly" off although they are named.
        # Neither is a fault of the caller's.
        with warnings.catch_warnings(action="ignore"):
            torch.zeros(1, 1, device="cpu").to_sparse_csr()
            torch.sparse_coo_tensor([[0]], [0.0], (1,), device="cpu", check_invariants=False)

    def values_of(self, x: Any) -> Any:
        if x.layout is not torch.sparse_coo:
            return x.values()
        # Only a coalesced tensor gives values that keep its gradient.
        return x.coalesce().values() if x.requires_grad and torch.is_grad_enabled() else x._values()

    def take_apart(self, x: Any) -> Parts:
        name = _FORMATS.get(x.layout)
        if name is None or x.sparse_dim() != x.ndim or not x.ndim:
            raise other_format(f"{x.layout} with {x.sparse_dim()} sparse axes of {x.ndim}", "x.to_dense().to_sparse()")
        if name == "coo":
            x = x.coalesce() if x.requires_grad and torch.is_grad_enabled() else x
            return Parts(name, tuple(x.shape), self.values_of(x), x._indices().unbind(), x.is_coalesced())
        indices = (x.col_indices(), x.crow_indices()) if name == "csr" else (x.row_indices(), x.ccol_indices())
        return Parts(name, tuple(x.shape), x.values(), indices)

    def is_tidy(self, x: Any, parts: Parts) -> bool | None:
        """torch demands sorted and distinct indices of CSR and CSC, but by default does not check them."""
        return True if parts.format == "coo" or x.is_cuda else None

    def canonical(self, x: Any) -> Any:
        parts = self.take_apart(x)
        indices = parts.indices
        if parts.format != "coo":
            minor, pointers = indices
            major = torch.repeat_interleave(pointers.diff(), output_size=len(minor))
            indices = (major, minor) if parts.format == "csr" else (minor, major)
        stacked = torch.stack(indices).long()
        summed = torch.sparse_coo_tensor(stacked, parts.values.clone(), parts.shape, check_invariants=False).coalesce()
        return summed if parts.format == "coo" else summed.to_sparse(layout=x.layout)

    def as_coo(self, x: Any) -> Any:
        return x.to_sparse_coo()

    def holds(self, dtype: DType, ndim: int) -> bool:
        return not dtype.name.startswith(("float8", "uint16", "uint32", "uint64"))  # It has no sparse kernel for them.

    def assemble(self, parts: Parts) -> Any:
        options = {"device": parts.values.device, "check_invariants": False}
        if parts.format == "coo":
            (indices,) = parts.indices
            return torch.sparse_coo_tensor(indices, parts.values, parts.shape, is_coalesced=parts.canonical, **options)
        make = torch.sparse_csr_tensor if parts.format == "csr" else torch.sparse_csc_tensor
        return make(*parts.indices[::-1], parts.values, parts.shape, **options)
