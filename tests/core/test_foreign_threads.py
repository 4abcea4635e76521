"""The exit waits for a foreign thread that is inside the interpreter, and for no other."""

from tests.support.programs import output_of, run_program


def test_the_exit_waits_for_memory_that_xla_has_begun_to_release():
    program = """
    import sys, threading, time, jax, numpy as np, unidev as ud

    begun = threading.Event()

    class SlowToRelease(np.ndarray):
        def __del__(self):
            if threading.current_thread() is not threading.main_thread():
                begun.set()
                for _ in range(400):
                    time.sleep(0.001)
                print("released")

    def share():
        owner = SlowToRelease(2048, "f")
        owner[...] = 1
        return ud.to(np.frombuffer(owner, "f", 1000, -owner.ctypes.data % 64), "jax:cpu", copy=False)

    slow = jax.jit(lambda w, x: jax.lax.fori_loop(0, 8, lambda _, w: jax.numpy.tanh(w @ w), w)[0, 0] + x)
    weights = jax.numpy.ones((1000, 1000))
    while not begun.is_set():
        result = slow(weights, share())
        jax.numpy.ones(1)  # JAX drops its references at its next call.
        result.block_until_ready()
        begun.wait(0.1)
    sys.exit(7)
    """
    done = run_program(program)
    assert (done.returncode, done.stdout) == (7, "released\n"), done.stderr


def test_neither_a_sleeping_foreign_thread_nor_a_busy_daemon_is_waited_for():
    program = """
    import _thread, ctypes, hashlib, os, sys, threading, time
    from unidev._core.foreign_threads import is_foreign_thread_inside

    threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2**31 - 1), daemon=True).start()
    ident = _thread.start_new_thread(ctypes.CDLL(None).pause, ())
    while ident not in sys._current_exceptions() or is_foreign_thread_inside():
        time.sleep(0.01)
    ident = _thread.start_new_thread(lambda: time.sleep(100), ())
    while ident not in sys._current_frames():
        time.sleep(0.01)
    print(is_foreign_thread_inside(), flush=True)
    os._exit(0)
    """
    assert output_of(program) == "True\n"


def test_a_thread_does_not_wait_for_itself_when_threading_has_other_numbers():
    program = """
    import threading
    from unidev._core.foreign_threads import is_foreign_thread_inside

    threading.main_thread()._ident = 1  # As under gevent.
    print(is_foreign_thread_inside())
    threading.main_thread()._ident = threading.get_ident()
    """
    assert output_of(program) == "False\n"
