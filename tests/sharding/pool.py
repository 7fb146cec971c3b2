"""Processes that serve as ranks for one test after another, since starting them is slow."""

import itertools
import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch
from torch import distributed

SECONDS = 90


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    while task := pipe.recv():
        meeting, rank, count, function, arguments = task
        try:
            limit = timedelta(seconds=SECONDS)
            distributed.init_process_group("gloo", f"file://{meeting}", limit, count, rank)
            result = function(*arguments)
            distributed.barrier()
            distributed.destroy_process_group()
        except BaseException:
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
            os._exit(1)  # which frees the ranks that wait for this one
        pipe.send_bytes(pickle.dumps((None, result)))


class Pool:
    def __init__(self, folder):
        self._meetings = (folder / str(number) for number in itertools.count())
        self._members = []

    def run(self, count, function, *arguments):
        context, meeting = multiprocessing.get_context("spawn"), next(self._meetings)
        while len(self._members) < count:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._members.append((process, ours))
        pipes = [pipe for _, pipe in self._members[:count]]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send((meeting, rank, count, function, arguments))
            answers = [pipe.recv() if pipe.poll(SECONDS) else ("It hangs.", None) for pipe in pipes]
            failures = [f"Rank {n}: {text}" for n, (text, _) in enumerate(answers) if text]
            assert not failures, "\n".join(failures)
        except BaseException:
            self.close()
            raise
        return [result for _, result in answers]

    def close(self):
        while self._members:
            process, _ = self._members.pop()
            process.kill()
            process.join()
