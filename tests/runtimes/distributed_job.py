"""One of two gloo processes: python distributed_job.py RANK. Each way of training writes its own snapshot."""

import sys
import warnings
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tensorql as tql


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 5))


def train(name, model, rows=slice(None), state=True, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"grads": "final", "optimizer": optimizer if state else None} | options
    with tql.connect().capture(model, name, **options):
        for batch in torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(1)):
            optimizer.zero_grad()
            model(batch[rows]).square().mean().backward()
            optimizer.step()


def summed(_, bucket):
    return (
        distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
    )


def main(rank):
    distributed.init_process_group("gloo", Path("rendezvous").absolute().as_uri(), rank=rank, world_size=2)
    mesh, half = init_device_mesh("cpu", (2,)), slice(2 * rank, 2 * rank + 2)
    if rank == 0:
        train("single", network())
    train(f"ddp-{rank}", DistributedDataParallel(network()), half)
    broken = DistributedDataParallel(network())
    broken.register_comm_hook(None, summed)
    train(f"summed-{rank}", broken, half)
    train(f"fsdp-{rank}", fully_shard(network(), mesh=mesh), half)
    flat = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    train(f"flat-{rank}", flat, half, state=False)
    train(f"tp-{rank}", parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))
    with warnings.catch_warnings(record=True) as caught:
        train(f"local-{rank}", DistributedDataParallel(network()), half, state=False, grads=True)
    assert any("grads='final'" in str(warning.message) for warning in caught)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
