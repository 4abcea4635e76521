"""The values of tensors, in short. A write through `data` changes those and counts no new version."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from unidev._backends.protocol.transforms import checksum
from unidev._core import runtime
from unidev._core.carrier import host_view
from unidev._core.layout import Layout

# A GPU gives one sum for each row. It takes a batch at a time, which bounds the memory that it needs.
_ROW_BYTES, _BATCH_BYTES = 2**14, 2**24
_WORDS = {1: torch.uint8, 2: torch.int16}


def checksums(tensors: Sequence[Any], may_wait: bool) -> list[Any]:
    """For plain strided tensors. The address stands in for values that cannot be read."""
    found: list[Any] = [tensor.data_ptr() for tensor in tensors]
    by_gpu: defaultdict[Any, list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if not (found[at] and (nbytes := _bytes_spanned(tensor))):
            continue
        if tensor.is_cpu:  # `numpy()` would refuse some dtypes, and forbid the tensor to grow.
            block = Layout(found[at], (nbytes,), (1,), np.dtype(np.uint8), None, readonly=True)
            found[at] = checksum(np, host_view(block, tensor))
        elif tensor.is_cuda and may_wait:
            by_gpu[tensor.device].append(at)
    if by_gpu and not torch.cuda.is_current_stream_capturing():
        for places in by_gpu.values():
            runtime.report("host wait", 0, "the tensors that a derivative closes over are checked for changes")
            places.sort(key=lambda at: tensors[at].itemsize)
            for at, number in zip(places, summed_together([tensors[at] for at in places]), strict=True):
                found[at] = number
    return found


def _bytes_spanned(tensor: Any) -> int:
    """0 if it is empty, or its storage has shrunk."""
    span = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    fits = (tensor.storage_offset() + span) * tensor.itemsize <= tensor.untyped_storage().nbytes()
    return int(span * tensor.itemsize) if fits and tensor.numel() else 0


def summed_together(tensors: Sequence[Any]) -> list[int]:
    """For tensors on one device, with a few kernels for each batch and one download."""
    with torch._C._DisableFuncTorch():
        blocks = [_words_of(tensor) for tensor in tensors]
        # Integers, since floats would round a small change away. Unequal factors notice a new order.
        factors = torch.arange(2**20, 2**20 + _ROW_BYTES // 4, device=blocks[0].device) ** 3 % (2**31 - 1)
        rows = (torch.cat(batch).view(torch.int32).view(-1, len(factors)) for batch in _batches(blocks))
        sums = torch.cat([(each * factors).sum(1) for each in rows]).cpu().numpy()
    ends = accumulate((-(-block.nbytes // _ROW_BYTES) for block in blocks), initial=0)
    return [hash(sums[start:end].tobytes()) for start, end in pairwise(ends)]


def _words_of(tensor: Any) -> Any:
    """`view` would refuse gaps and a pending conjugation."""
    words = torch.empty(0, dtype=_WORDS.get(tensor.itemsize, torch.int32), device=tensor.device)
    start, count = tensor.storage_offset() * tensor.itemsize // words.itemsize, _bytes_spanned(tensor) // words.itemsize
    return torch._C.TensorBase.set_(words, tensor.untyped_storage(), start, (count,), (1,))


def _batches(blocks: Sequence[Any]) -> Iterator[list[Any]]:
    """Each has one dtype, and zeros that fill up every block's last row."""
    zeros = {dtype: blocks[0].new_zeros(_ROW_BYTES, dtype=dtype) for dtype in {block.dtype for block in blocks}}
    batch: list[Any] = []
    nbytes = 0
    for block in blocks:
        for part in block.split(_BATCH_BYTES // block.itemsize) if block.nbytes > _BATCH_BYTES else (block,):
            if batch and (nbytes + part.nbytes > _BATCH_BYTES or part.dtype != batch[0].dtype):
                yield batch
                batch, nbytes = [], 0
            gap = -part.nbytes % _ROW_BYTES
            batch += [part, zeros[part.dtype][: gap // part.itemsize]] if gap else [part]
            nbytes += part.nbytes + gap
    yield batch
