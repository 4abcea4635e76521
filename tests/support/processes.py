"""Programs that send shared arrays between real processes. Each asserts what it expects.

Every child imports this module, so it imports no framework until one is needed.
"""

import concurrent.futures
import contextlib
import errno
import functools
import multiprocessing as mp
import os
import pickle
import resource
import signal
import threading
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import unidev as ud
from unidev._interop.processes import deaths, descriptors, workers

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
WAIT = 100


def message_of(item):
    """As bytes: Python 3.13.0 fails to collect a garbage cycle that has the view which `dumps` gives."""
    return bytes(ForkingPickler.dumps(item))


def shared(device, values=VALUES):
    return ud.to_shared(ud.to(values, device))


def values_of(x):
    return np.array(ud.to(x, "numpy"))


def segments(pid="self"):
    """How many mappings and descriptors of the host's shared memory a process has."""
    names = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed since the listing.
            names.append(os.readlink(link))
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:unidev"), sum("memfd:unidev" in name for name in names)


def eventually(condition):
    deadline = time.monotonic() + WAIT / 5
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)


def started(context, target, *args):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def joined(process, code=0):
    process.join(WAIT)
    assert process.exitcode == code


def serving(context):
    """A child that calls what it is sent, and a function that asks it to."""
    ours, theirs = context.Pipe()
    process = started(context, _serve, theirs)
    theirs.close()

    def ask(*call):
        ours.send(call)
        return ours.recv()

    return process, ask


def _serve(connection):
    while True:
        connection.send(_call(*connection.recv()))


def _call(function, *args):
    return function(*args)


_kept = []


def keep(x):
    _kept.append(x)


def kept():
    return _kept.pop()


def incremented(x):
    x += 1
    return x


def _put_incremented(queue, x):
    queue.put((str(x.device), incremented(x)))


def through_queues(method, device):
    """From a `Process` argument, through a second child to this process. Each child exits as soon as it has sent."""
    context, x = mp.get_context(method), shared(device)
    there, back = context.Queue(), context.SimpleQueue()
    children = [started(context, _put_incremented, there, x), started(context, _forward, there, back)]
    name, result = back.get()
    assert name == str(x.device) == str(result.device)
    np.testing.assert_array_equal(values_of(result), VALUES + 2)
    np.testing.assert_array_equal(values_of(x), VALUES + (0 if x.backend == "jax" else 2))
    for child in children:
        joined(child)


def _forward(inbox, outbox):
    name, x = inbox.get()
    outbox.put((name, incremented(x)))


def _describe(tree):
    return {name: (str(x.device), values_of(x)) for name, x in tree.items()}


def _write_through_views(tree):
    tree["column"][...] = -1
    tree["reversed"][0, 0] = -2
    return tree["whole"]


def views_and_backends(*devices):
    process, ask = serving(mp.get_context("spawn"))
    for x in ud.to_shared({device: ud.to(VALUES, device) for device in devices}).values():
        tree = {"whole": x, "column": x[:, 1], "reversed": x[::-1], "transposed": x.T[1:]}
        expected = {"whole": VALUES, "column": VALUES[:, 1], "reversed": VALUES[::-1], "transposed": VALUES.T[1:]}
        for name, (there, values) in ask(_describe, tree).items():
            assert there == str(x.device)
            np.testing.assert_array_equal(values, expected[name])
        ask(keep, x)
        assert ask(kept).ptr == x.ptr
        written = VALUES.copy()
        written[:, 1], written[2, 0] = -1, -2
        np.testing.assert_array_equal(values_of(ask(_write_through_views, tree)), written)
        np.testing.assert_array_equal(values_of(x), VALUES if x.backend == "jax" else written)
    process.kill()


def _made(device, number):
    return shared(device, VALUES + number)


def _add_to_kept(row):
    _kept[0][row] += 1


def through_pools(method, device="numpy"):
    """Each worker exits, or is killed, as soon as it has returned."""
    context, make = mp.get_context(method), functools.partial(_made, device)
    with context.Pool(2, maxtasksperchild=1) as pool:
        results = pool.map_async(make, range(3), chunksize=1).get(WAIT)
    one_task = {} if method == "fork" else {"max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, context, **one_task) as executor:
        results.append(executor.submit(incremented, make(2)).result(WAIT))
    for number, result in enumerate(results):
        np.testing.assert_array_equal(values_of(result), VALUES + number)
    if device == "numpy":
        with context.Pool(2, keep, (results[0],)) as pool:
            pool.map_async(_add_to_kept, range(3)).get(WAIT)
        np.testing.assert_array_equal(values_of(results[0]), VALUES + 1)


class _Rows:
    def __init__(self, rows, visits):
        self.rows, self.visits = rows, visits

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        self.visits[at] += 1
        return self.rows[at]


def _collate(rows):
    return ud.to_shared({"rows": ud.stack(rows), "count": len(rows)})


def through_a_data_loader(method):
    import torch

    values = np.arange(40, dtype=np.float32).reshape(20, 2)
    dataset = _Rows(shared("torch:cpu", values), ud.to_shared(np.zeros(20, int)))
    loader = torch.utils.data.DataLoader(dataset, 2, num_workers=1, collate_fn=_collate, multiprocessing_context=method)
    batches = list(loader)
    assert {(batch["rows"].backend, batch["count"]) for batch in batches} == {("torch", 2)}
    np.testing.assert_array_equal(np.concatenate([values_of(batch["rows"]) for batch in batches]), values)
    assert values_of(dataset.visits).tolist() == [1] * 20
    assert segments() == (12, 12)
    if method == "fork":  # A loader kills a worker that is slow to stop.
        iterator = iter(loader)
        next(iterator)
        (worker,) = iterator._workers
        del iterator
        assert worker.exitcode == 0
    del batches
    assert segments() == (2, 2)


def _step(model):
    import torch

    model.bias.sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return model.bias.detach()


def a_shared_model(device):
    ud.to_shared(VALUES)  # Before torch is imported.
    import torch

    model = torch.nn.Linear(4, 3)
    state = ud.to_shared(ud.to(model.state_dict(), device))
    before = values_of(state["bias"])
    model.load_state_dict(ud.to(state, device), assign=True)
    process, ask = serving(mp.get_context("spawn"))
    bias = ask(_step, model.share_memory())
    assert (type(bias), bias.data_ptr()) == (torch.Tensor, state["bias"].ptr)
    np.testing.assert_allclose(values_of(state["bias"]), before - 1)
    process.kill()


def lifetime():
    process, ask = serving(mp.get_context("spawn"))
    files = set(os.listdir("/dev/shm"))
    ask(keep, shared("numpy"))
    eventually(lambda: segments() == (0, 0))
    assert segments(process.pid) == (1, 1)
    x = ask(kept)
    eventually(lambda: segments(process.pid) == (0, 0))
    ask(keep, x)
    process.kill()
    joined(process, -signal.SIGKILL)
    np.testing.assert_array_equal(values_of(x), VALUES)
    del x
    eventually(lambda: segments() == (0, 0))
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "unidev" in name]


def _send_two(connection, ending):
    workers._USUAL_PATIENCE = 0.1
    connection.send(shared("numpy"))
    connection.recv()
    connection.send(shared("numpy"))
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)


def dead_senders():
    context = mp.get_context("fork")
    for ending, code in (("exit", 0), ("kill", -signal.SIGKILL)):
        ours, theirs = context.Pipe()
        process = started(context, _send_two, theirs, ending)
        theirs.close()
        first = ours.recv()
        ours.send(None)
        joined(process, code)
        with pytest.raises(ud.ExchangeError, match="its sender has exited"):
            ours.recv()
        np.testing.assert_array_equal(values_of(first), VALUES)
        assert segments() == (1, 1)


def _count_to_seven(page, connection):
    def live():
        page[0] = 7
        deaths.tie_to_this_thread(page.ptr)
        if (child := os.fork()) == 0:  # It outlives its parent, and must not keep it alive.
            connection.recv()
            os._exit(0)
        connection.send(child)
        time.sleep(WAIT)

    threading.Thread(target=live).start()


def killed_while_counting():
    page, (ours, theirs) = ud.to_shared(np.zeros(1, np.uint64)), mp.Pipe()
    process = started(mp.get_context("fork"), _count_to_seven, page, theirs)
    ours.recv()
    alive = int(page[0])
    assert 7 < alive < deaths.DEAD
    process.kill()
    eventually(lambda: int(page[0]) != alive)
    ours.send(None)
    assert int(page[0]) == deaths.DEAD | 7


class _Message:
    """Arrives as what it holds a pickle of."""

    def __init__(self, message):
        self.message = message

    def __reduce__(self):
        return pickle.loads, (self.message,)


def _send_and_die(connection):
    connection.send(shared("numpy"))
    os._exit(0)


def pools_never_hang():
    ours, theirs = mp.Pipe()
    joined(started(mp.get_context("fork"), _send_and_die, theirs))
    spoilt = _Message(ours.recv_bytes())
    with mp.get_context("forkserver").Pool(1, keep, (spoilt,)) as pool:
        with pytest.raises(ud.ExchangeError, match="its sender has exited"):
            pool.apply_async(incremented, (spoilt,)).get(WAIT)
        result = pool.apply_async(_Message, (spoilt.message,)).get(WAIT)
        for use in (repr, values_of, np.asarray, len, ud.sum, lambda x: x + 1, lambda x: x[0]):
            with pytest.raises(ud.ExchangeError, match="its sender has exited"):
                use(result)
        assert pool.apply_async(abs, (-1,)).get(WAIT) == 1


def _total(leaves):
    return sum(int(leaf[0]) for leaf in leaves), segments()


def _drain(queue, count, answers):
    answers.put(_total([queue.get() for _ in range(count)])[0])


def few_descriptors():
    context, leaves = mp.get_context("forkserver"), [np.full(3, at) for at in range(3000)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 1024))
    process, ask = serving(context)
    tree = ud.to_shared(leaves)
    assert ask(_total, tree) == (sum(range(3000)), (1, 1))
    process.kill()

    # A queue that is longer than the soft limit, and one array that is in it more often than the hard limit.
    for items in ([ud.to_shared(leaf) for leaf in leaves[:400]], [tree[1]] * 1500):
        queue, answers = context.Queue(), context.Queue()
        for item in items:
            queue.put(item)
        child = started(context, _drain, queue, len(items), answers)
        assert answers.get(timeout=WAIT) == _total(items)[0]
        joined(child)

    held = []
    with pytest.raises(OSError, match="share many arrays as one tree") as refusal:
        held.extend(map(ud.to_shared, leaves))
    assert refusal.value.errno == errno.EMFILE
    ours, theirs = context.Pipe()
    ours.send(held[7])
    assert int(theirs.recv()[0]) == 7


def _as_another_user(message, answers):
    os.setuid(65534)
    try:
        answers.send(repr(pickle.loads(message)))
    except ud.ExchangeError as error:
        answers.send(str(error))


def other_users():
    """Each end checks the other, and a refusal does not use the ticket up."""
    context = mp.get_context("fork")
    messages = [message_of(shared("numpy")) for _ in range(2)]
    ours, theirs = context.Pipe()
    joined(started(context, _as_another_user, messages[0], theirs))
    assert "another user" in ours.recv()
    check, pid = descriptors._is_same_user, os.getpid()
    descriptors._is_same_user = lambda connection: os.getpid() != pid or check(connection)
    joined(started(context, _as_another_user, messages[1], theirs))
    assert "cannot be received" in ours.recv()
    for message in messages:
        np.testing.assert_array_equal(values_of(ForkingPickler.loads(message)), VALUES)


def _print_sum(connection, x):
    print(int(ud.sum(x + connection.recv())))


def sent_at_the_last_line():
    context = mp.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_print_sum, args=(theirs, shared("numpy"))).start()
    ours.send(shared("numpy"))
