"""The threads of C libraries, which must leave the interpreter before it shuts down.

From then on Python ends any thread that asks for its lock, and C++ code such as XLA's answers by aborting the process.
"""

import contextlib
import gc
import sys
import threading
import time
from pathlib import Path

_LONGEST_WAIT = 2.0


def is_foreign(thread: threading.Thread) -> bool:
    return thread.name.startswith("Dummy-")


def await_foreign_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    time.sleep(0.01)  # A thread cannot be seen until it has asked for the lock.
    while is_foreign_thread_inside() and time.monotonic() < deadline:
        time.sleep(0.001)


def is_foreign_thread_inside() -> bool:
    """Whether a thread that Python did not start is running Python code, or may be on its way to."""
    own = [thread for thread in threading.enumerate() if not is_foreign(thread)]
    gc.collect(0)  # In Python 3.11, a collection that starts inside the next two calls can deadlock.
    listed = sys._current_exceptions().keys()  # Unlike the frames, these list a thread that awaits the lock.
    frames, here = sys._current_frames(), sys._getframe()
    # This thread is known by its frame, since gevent gives `threading` other numbers.
    foreign = {ident for ident in listed if frames.get(ident) is not here} - {thread.ident for thread in own}
    if not foreign.isdisjoint(frames):
        return True
    # torch's autograd threads stay listed for life, asleep, and must not hold up the exit.
    return bool(foreign) and _is_any_awake_but({threading.get_native_id(), *(thread.native_id for thread in own)})


def _is_any_awake_but(native_ids: set[int | None]) -> bool:
    """Reading a file frees the interpreter's lock, which wakes a thread that awaits it."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has ended.
            state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state in (b"R", b"D") and int(task.name) not in native_ids:
                return True
    return False
