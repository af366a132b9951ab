"""Three real gloo processes that run whatever they are sent, so that many tests share one start."""

import pickle
from datetime import timedelta

import torch
import torch.distributed as dist
from processes import FRESH

WORLD = 3
# The pair leaves out process 0, so that ranks within it differ from global ones.
MEMBERS = {3: [0, 1, 2], 2: [1, 2], 1: [0]}
PATIENCE = 120


def _serve(rank, store, pipe):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    groups = {size: None if size == WORLD else dist.new_group(members, timeout) for size, members in MEMBERS.items()}
    while True:
        size, function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            outcome = function(*arguments, group=groups[size])
        except Exception as error:
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))


class Ranks:
    def __init__(self, store):
        self.pipes, self.processes = [], []
        for rank in range(WORLD):
            near, far = FRESH.Pipe()
            self.processes.append(FRESH.Process(target=_serve, args=(rank, store, far), daemon=True))
            self.processes[-1].start()
            self.pipes.append(near)
            far.close()

    def attempt(self, function, *per_rank):
        """Calls function(*arguments, group=group) on as many ranks as each sequence has entries.

        Returns each rank's result or exception.
        """
        size = len(per_rank[0])
        pipes = [self.pipes[member] for member in MEMBERS[size]]
        for pipe, arguments in zip(pipes, zip(*per_rank, strict=True), strict=True):
            pipe.send_bytes(pickle.dumps((size, function, arguments)))
        return [_outcome(pipe) for pipe in pipes]

    def run(self, function, *per_rank):
        outcomes = self.attempt(function, *per_rank)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _outcome(pipe):
    assert pipe.poll(PATIENCE), "a rank hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError as death:
        return death
