"""The export to mpi4py, which takes an array through DLPack but knows neither strides nor streams."""

import ctypes
import functools
import sys
from typing import Any

from unidev._array.native_operators import needs_watching, prepare_native_write
from unidev._core.errors import CopyNeededError, ExchangeError
from unidev._exchange.export import lend_capsule
from unidev._exchange.lending import is_readonly
from unidev._exchange.request import needs_of
from unidev._exchange.transfers import await_uploads
from unidev._exchange.wrapper import Wrapper, unwrap, why_copied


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


def capsule_for(array: Wrapper, max_version: tuple[int, int] | None) -> Any:
    """The array's own memory, row-major and with no work pending. A copy would lose what a receive writes."""
    native, device = unwrap(array)
    if device.ordinal is not None and _lacks_cuda(sys.modules["mpi4py.MPI"]):
        raise ExchangeError(
            "this MPI reports no support for CUDA, and would crash on GPU memory; pass what "
            "unidev.borrow(x, 'numpy', order='C') yields or, if that report is wrong, x.native after x.synchronize()"
        )
    if max_version is None and is_readonly(native, device):
        raise ExchangeError("this array is read-only, and only mpi4py 4 or later can be told so")
    if array._view is None and not is_readonly(native, device) and needs_watching(array, array.backend):
        prepare_native_write(array, array.backend, "MPI")  # It does not say whether it sends or receives.
    stream = device.current_stream()
    try:
        why_copied(array, False)
        capsule, loan = lend_capsule(native, device, stream, max_version, False, needs=needs_of("C", device))
    except CopyNeededError:
        raise CopyNeededError(
            "MPI moves bytes as they lie, and this array's are not its values in row-major order; "
            "pass what unidev.borrow(x, order='C') yields, with write=True for a receive"
        ) from None
    if device.ordinal is None:
        await_uploads(loan.buffer)
    else:
        stream.synchronize()  # The loan has ordered it after the memory's other users.
    return capsule
