"""Jobs that tests run in other processes: `python workers.py <job> <arguments>`."""

import itertools
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import torchhooks as th
from toys import linear, rows

# On Windows this signal ends a process at once, and is then its exit status.
KILL = signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL
KILLED = KILL if sys.platform == "win32" else -KILL


def model_and_input():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Tanh())), torch.randn(150, 3)


def extract(path, **options):
    return th.extract_activations(*model_and_input(), ["0", "1.0"], path=path, **options)


def die_at(name, call):
    """Be killed on the given call of an `os` function, so at an exact point of a write."""
    real, calls = getattr(os, name), itertools.count(1)

    def maybe(*args):
        return os.kill(os.getpid(), KILL) if next(calls) == int(call) else real(*args)

    setattr(os, name, maybe)


def killed_extraction(path, name, call):
    die_at(name, call)
    extract(path)


def killed_save(path):
    die_at("fsync", 2)
    th.Snapshot(linear([[1]]), linear([[2]])).save_state(path)


def second_writer(path):
    """Say when it is ready, and start when told, so that it overlaps with the first."""
    extract(f"{path} warm-up")
    print("ready", flush=True)
    input()
    extract(path, batch_size=1)


def distributed(path):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(linear([[2]])))
    with (
        th.hook_outputs(model, gather=True) as values,
        th.hook_output(model.module[0], grad=True, gather=True) as gradients,
    ):
        (model(rows(1) if rank == 0 else rows(2, 3)) * (rank + 1)).sum().backward()
    assert th.activations(values)["0"].tolist() == [[2], [4], [6]]
    assert th.activations(gradients).tolist() == [[1], [2], [2]]
    if rank == 0:  # looking must not wait for the other process
        assert [row.layer for row in th.layer_info(model)] == ["(model)", "0"]
        assert th.run_model(model, rows(1)).item() == 2
    for turn in range(2):
        if turn == rank:
            extract(path)
            assert len(os.listdir(path)) == 1 + (3, 5)[rank]
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
