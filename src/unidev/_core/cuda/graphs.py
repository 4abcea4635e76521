"""What frameworks do not offer for a CUDA graph: a stream to capture it on, and a look at the memory that it uses."""

import ctypes
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

from unidev._core import runtime
from unidev._core.cuda.driver import BindingsDriver
from unidev._core.cuda.streams import Stream, stream_at

_WORD = ctypes.sizeof(ctypes.c_void_p)
_WITHOUT_ADDRESSES = ("EMPTY", "MEM_ALLOC", "MEM_FREE")
# How `occupy` takes addresses: in blocks small enough to fit any gap between two graphs.
_BLOCK, _MOST_BLOCKS = 2 * 2**20, 4096


class NotCapturableError(Exception):
    """Says why the replay of some work would be wrong. The work then runs in the usual way."""


def _driver() -> BindingsDriver:
    return cast(BindingsDriver, runtime.current.driver)


def take_stream(ordinal: int) -> Stream:
    """A stream for one graph alone, since torch frees a stream's cuBLAS workspace with any graph made on it."""
    try:
        stream: Stream = runtime.current.capture_streams[ordinal].pop()
    except IndexError:
        driver = _driver()
        flags = int(driver._api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        native = driver._on(ordinal, driver._api.cuStreamCreate, flags)
        stream = stream_at(int(native), ordinal, native)
    return stream


def begin_capture(stream: Stream) -> None:
    driver = _driver()
    driver._on(stream._ordinal, driver._api.cuStreamBeginCapture, stream._handle, driver._relaxed)


def occupy(addresses: Iterable[int], stream: Stream) -> None:
    """Gives the graph under capture the free addresses of graphs up to these. Unless launched, it takes no memory."""
    highest = max(addresses, default=0)
    for _ in range(_MOST_BLOCKS if highest else 0):
        ptr = _driver().allocate(_BLOCK, stream._handle, stream._ordinal)
        if ptr is None or ptr + _BLOCK > highest:
            return


def addresses_in(graph: int, ordinal: int) -> set[int]:
    """Every word that the graph's kernels and copies were given. The addresses that it uses are among them."""
    driver, words = _driver(), set[int]()
    api = driver._api
    count = driver._on(ordinal, api.cuGraphGetNodes, graph)
    for node in api.cuGraphGetNodes(graph, count)[1] if count else ():
        kind = driver._on(ordinal, api.cuGraphNodeGetType, node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        if kind == "KERNEL":
            for address, size in _arguments(api, driver._on(ordinal, api.cuGraphKernelNodeGetParams, node)):
                words.update((ctypes.c_uint64 * (size // _WORD)).from_address(address))
        elif kind == "MEMSET":
            words.add(int(driver._on(ordinal, api.cuGraphMemsetNodeGetParams, node).dst))
        elif kind == "MEMCPY":
            copy = driver._on(ordinal, api.cuGraphMemcpyNodeGetParams, node)
            if api.CUmemorytype.CU_MEMORYTYPE_HOST in (copy.srcMemoryType, copy.dstMemoryType):
                raise NotCapturableError("it copies to or from the host")
            words.update((int(copy.srcDevice), int(copy.dstDevice)))
        elif kind not in _WITHOUT_ADDRESSES:
            raise NotCapturableError(f"its graph has a node of the kind {kind}")
    return words


def _arguments(api: Any, launch: Any) -> Iterator[tuple[int, int]]:
    """The address and size on the host of each argument of a kernel, or of the one buffer that has them all."""

    def word(table: int, index: int) -> int:
        return ctypes.c_size_t.from_address(table + index * _WORD).value

    if launch.extra:
        tags = itertools.takewhile(lambda at: word(launch.extra, at), itertools.count(0, 2))
        values = {word(launch.extra, at): word(launch.extra, at + 1) for at in tags}
        yield values[api.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT], word(values[api.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT], 0)
    elif launch.kernelParams:
        ask, kernel = (
            (api.cuFuncGetParamInfo, launch.func) if int(launch.func) else (api.cuKernelGetParamInfo, launch.kern)
        )
        for index in itertools.count():
            status, _, size = ask(kernel, index)
            if status == api.CUresult.CUDA_ERROR_INVALID_VALUE:  # There is no other way to count them.
                return
            if status:
                raise NotCapturableError(f"the driver cannot tell a kernel's arguments ({status.name})")
            yield word(launch.kernelParams, index), size
