"""Real processes in a gloo group on loopback, started once and given one case after another.

    def total(start):                      # At the top level of a module. Arguments and results are pickled.
        value = torch.tensor(start + dist.get_rank())
        dist.all_reduce(value)
        return value

    assert ranks.run(2, total, 10) == [21, 21]

The group is `dist.group.WORLD`. Processes are replaced after a case in which one raised or died.
"""

import atexit
import contextlib
import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LOOPBACK = "lo" if os.uname().sysname == "Linux" else "lo0"
#: A case that takes longer than this has hung.
_SECONDS = 150
_CONTEXT = multiprocessing.get_context("forkserver")
# Importing these is most of the time that a process takes to start, and this way it happens once.
_CONTEXT.set_forkserver_preload(["nntorch", "torch._dynamo", "pytest"])
_TEAMS = {}


class Died(Exception):
    """Stands for the result of a rank whose process ended."""


def run(size, function, *args, **kwargs):
    """What `function` returns on each of `size` ranks. Raises the first exception that any of them raises."""
    results = _results(size, (function, args, kwargs), patient=False)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def outcomes(size, function, *args, **kwargs):
    """Like `run`, but waits for every rank, and gives an exception or `Died` as that rank's result."""
    return _results(size, (function, args, kwargs), patient=True)


def _results(size, case, patient):
    team = _TEAMS.pop(size, None) or _Team(size)
    results, waiting = [None] * size, {pipe: rank for rank, pipe in enumerate(team.pipes)}
    healthy = True
    try:
        for pipe in team.pipes:
            pipe.send_bytes(pickle.dumps(case))
        while waiting and (healthy or patient):
            ready = wait(list(waiting), _SECONDS)
            assert ready, f"Ranks {list(waiting.values())} hang. The others gave {results}."
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[rank] = Died(f"Rank {rank} died.")
                healthy &= not isinstance(results[rank], BaseException)
    finally:
        if healthy and not waiting:
            _TEAMS[size] = team
        else:
            team.stop()
    return results


class _Team:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self.pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(rank, size, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.stop)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=2 * _SECONDS))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send_bytes(_answer(rank, pipe.recv_bytes()))


def _answer(rank, case):
    try:
        function, args, kwargs = pickle.loads(case)
        gc.freeze()  # As in conftest.py.
        return pickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        story = f"On rank {rank}:\n{traceback.format_exc()}"
        try:
            error.add_note(story)
            return pickle.dumps(pickle.loads(pickle.dumps(error)))
        except Exception:
            return pickle.dumps(RuntimeError(story))
