"""Letting the threads of C libraries leave the interpreter before it shuts down.

From then on Python ends any thread that asks for its lock, and C++ code such as XLA's answers by aborting the process.
"""

import contextlib
import gc
import sys
import threading
import time
from pathlib import Path

_LONGEST_WAIT = 5.0


def await_foreign_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    time.sleep(0.01)  # A thread cannot be seen until it has asked for the lock.
    while is_foreign_thread_inside() and time.monotonic() < deadline:
        time.sleep(0.001)


def is_foreign_thread_inside() -> bool:
    """Whether a thread that Python did not start is running Python code, or may be on its way to."""
    own = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy-")}
    gc.collect(0)  # In Python 3.11, a collection that starts inside the next two calls can deadlock.
    foreign = sys._current_exceptions().keys() - own  # Unlike the frames, these list a thread that awaits the lock.
    # torch's autograd threads stay listed for life, asleep, and must not hold up the exit.
    return bool(foreign) and (not foreign.isdisjoint(sys._current_frames()) or _is_another_thread_awake())


def _is_another_thread_awake() -> bool:
    """Reading a file frees the interpreter's lock, which wakes a thread that awaits it."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread has ended.
            state = (task / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state in (b"R", b"D") and int(task.name) != threading.get_native_id():
                return True
    return False
