"""Trains an encoder to match a target distribution by MMD, then searches and samples its sharded embeddings.

Run it with: torchrun --standalone --nproc-per-node=2 examples/sharded_embeddings.py
"""

import os

import torch
import torch.distributed as dist

# If torch imported this later, its default arguments would keep the process group's threads running, and one of
# them could abort the process as it exits.
import torch.distributed.nn
from torch.nn.parallel import DistributedDataParallel

import pairkit as pk
import pairkit.distributed


def train_and_search(device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def report(text: str) -> None:
        if rank == 0:
            print(text)

    torch.manual_seed(rank)
    inputs = torch.randn(500 + 100 * rank, 16, device=device)  # shards need not be equal
    target = 2 + 0.5 * torch.randn(400, 4, device=device)
    encoder = DistributedDataParallel(torch.nn.Linear(16, 4, device=device))
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.3)

    for step in range(31):
        loss = pk.distributed.mmd2(encoder(inputs), target, pk.Energy())
        if step % 30 == 0:
            report(f"step {step}: MMD² {loss.item():.4f}")
        optimizer.zero_grad()
        (loss * ranks).backward()  # DDP divides by the number of ranks
        optimizer.step()

    with torch.no_grad():
        embeddings = encoder(inputs)
    neighbors = pk.distributed.knn(embeddings, k=5)
    report(f"neighbors of row 0, from all ranks: {neighbors.indices[0].tolist()}")
    density = pk.distributed.kernel_matmul(embeddings, None, torch.ones_like(embeddings[:, 0]), pk.RBF(0.5))
    report(f"rows from sparse regions: {pk.distributed.choice(1 / density, 5, replace=False).tolist()}")


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # The model must go before the group. As its last owner, it would wait for Gloo's threads while holding the GIL,
    # which they may need.
    train_and_search(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
