"""Real processes that are cheap to start, as each is a fork of one interpreter that has done the imports."""

import gc
import multiprocessing.forkserver
import os
import socket
import threading
import traceback
from functools import cache
from pathlib import Path
from unittest import mock

import cloudpickle
from tqdm import tqdm

_PRELOADED = ["tiny_jobs", "peft", "pytest", "torch.distributed.fsdp", "torch._dynamo"]
_LONGEST_WAIT = 300


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    quiet = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1", **quiet):
        multiprocessing.forkserver.ensure_running()
    return context


def _serve(work, variables, line):
    gc.freeze()  # or each collection would copy all the pages of the imports
    os.environ.update(variables)
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which a killed process leaves behind
    try:
        outcome = cloudpickle.loads(work)()
    except BaseException as error:
        error.add_note(traceback.format_exc())
        outcome = error
    line.send_bytes(cloudpickle.dumps(outcome))


class Process:
    """`work`, in a process of its own with these environment `variables`."""

    def __init__(self, work, variables=()):
        self._line, theirs = _context().Pipe()
        arguments = cloudpickle.dumps(work), dict(variables), theirs
        self._process = _context().Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def kill(self):
        self._process.kill()

    def outcome(self):
        """What the work gave or raised, or else the exit code of its process."""
        try:
            assert self._line.poll(_LONGEST_WAIT), "the process hangs"
            return cloudpickle.loads(self._line.recv_bytes())
        except EOFError:
            self._process.join()
            return self._process.exitcode
        finally:
            self._process.join(_LONGEST_WAIT // 10)
            self.kill()


def result(outcome):
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def as_torchrun(rank, ranks):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return places | {"MASTER_ADDR": "127.0.0.1"}


def on_ranks(work, ranks=2, launcher=as_torchrun):
    """The outcome of `work(rank)` in each of several processes, which meet on Gloo over loopback."""
    shared, team = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}, []
    for rank in range(ranks):
        own = {name: str(value) for name, value in launcher(rank, ranks).items()}
        team.append(Process(lambda rank=rank: work(rank), shared | own))
    try:
        return [process.outcome() for process in team]
    finally:
        for process in team:
            process.kill()
