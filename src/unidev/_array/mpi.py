"""The export to mpi4py, which takes an array through DLPack but knows neither strides nor streams."""

import ctypes
import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from unidev._array.native_operators import needs_watching, prepare_native_write
from unidev._core.errors import CopyNeededError, ExchangeError
from unidev._exchange.borrow import only_read
from unidev._exchange.export import lend_capsule
from unidev._exchange.lending import is_readonly
from unidev._exchange.request import needs_of
from unidev._exchange.transfers import await_uploads
from unidev._exchange.wrapper import Wrapper, unwrap, why_copied

_SENDS = frozenset("Send Bsend Rsend Ssend Isend Ibsend Irsend Issend".split())


def is_asking() -> bool:
    """mpi4py has no Python frames. But it asks while it handles the buffer protocol's error, which has its own."""
    error = sys.exception()
    traceback = None if error is None else error.__traceback__
    return traceback is not None and traceback.tb_frame.f_globals.get("__name__") == "mpi4py.MPI"


def _lacks_cuda(mpi: Any) -> bool:
    """MPICH ends the process if it is asked while it does not run."""
    query = _cuda_query(mpi.__file__)
    return query is not None and mpi.Is_initialized() and not mpi.Is_finalized() and not query()


@functools.cache
def _cuda_query(path: str) -> Any:
    """mpi4py does not wrap this extension of Open MPI and MPICH, but its module leads to the library that it uses."""
    return getattr(ctypes.CDLL(path), "MPIX_Query_cuda_support", None)


@functools.lru_cache(256)
def _is_send(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is spelled like `comm.Send(...)`. A call and its method start at one column."""
    steps = [(each, each.positions and each.positions[::2]) for each in dis.get_instructions(code)]
    steps = [(each, start) for each, start in steps if each.offset <= offset]
    loads = [each for each, start in steps if start == steps[-1][1] and each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    return bool(loads) and loads[-1].argval in _SENDS


def _may_write(array: Wrapper, max_version: tuple[int, int] | None, caller: FrameType | None) -> bool:
    """mpi4py does not say. A wrong "no" is safe where it gets a read-only capsule, into which it refuses to receive."""
    if is_readonly(*unwrap(array)) or id(array) in only_read:
        return False
    return max_version is None or caller is None or not _is_send(caller.f_code, caller.f_lasti)


def capsule_for(array: Wrapper, max_version: tuple[int, int] | None, caller: FrameType | None = None) -> Any:
    """The array's own memory, row-major and with no work pending. A copy would lose what a receive writes."""
    native, device = unwrap(array)
    if device.ordinal is not None and _lacks_cuda(sys.modules["mpi4py.MPI"]):
        raise ExchangeError(
            "this MPI reports no support for CUDA, and would crash on GPU memory; pass what "
            "unidev.borrow(x, 'numpy', order='C') yields or, if that report is wrong, x.native after x.synchronize()"
        )
    if max_version is None and is_readonly(native, device):
        raise ExchangeError("this array is read-only, and only mpi4py 4 or later can be told so")
    writes = _may_write(array, max_version, caller)
    if writes and array._view is None and needs_watching(array, array.backend):
        prepare_native_write(array, array.backend, "MPI")
    stream = device.current_stream()
    try:
        why_copied(array, False)
        needs = needs_of("C", device)
        capsule, loan = lend_capsule(native, device, stream, max_version, False, needs=needs, writable=writes)
    except CopyNeededError:
        raise CopyNeededError(
            "MPI moves bytes as they lie, and this array's are not its values in row-major order; "
            "pass what unidev.borrow(x, order='C') yields, with write=True for a receive"
        ) from None
    if writes:
        loan.buffer.notify_listeners()  # Autograd listens to torch's own memory only while it is on loan.
    if device.ordinal is None:
        await_uploads(loan.buffer)
    else:
        stream.synchronize()  # The loan has ordered it after the memory's other users.
    return capsule
