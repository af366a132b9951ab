"""`DistributedWeightedSampler` feeds DataLoaders in real gloo processes."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import pairkit as pk

WEIGHTS = [index % 5 for index in range(200)]
DRAWS = 101


def load_two_epochs(replace, group):
    """What every rank of the group loaded, as (epoch, rank, step)."""
    torch.manual_seed(dist.get_rank())
    place = {} if group is None else {"num_replicas": group.size(), "rank": group.rank()}
    sampler = pk.DistributedWeightedSampler(WEIGHTS, DRAWS, replace, seed=4, **place)
    loader, epochs = DataLoader(range(len(WEIGHTS)), batch_size=8, sampler=sampler), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        steps = []
        # A collective in each step, as in training: it would fail if the shares were of different lengths.
        for batch in loader:
            batches = [torch.empty_like(batch) for _ in range(dist.get_world_size(group))]
            dist.all_gather(batches, batch, group)
            steps.append(torch.stack(batches))
        epochs.append(torch.cat(steps, 1))
    return torch.stack(epochs)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("size", [2, 3], ids=["two ranks, named", "three ranks, from the default group"])
def test_the_loaders_share_one_draw(ranks, size, replace):
    whole = pk.DistributedWeightedSampler(WEIGHTS, DRAWS, replace, num_replicas=1, rank=0, seed=4)
    for loaded in ranks.run(load_two_epochs, [replace] * size):
        for epoch in range(2):
            whole.set_epoch(epoch)
            assert loaded[epoch].T.flatten().tolist() == list(whole)[: DRAWS - DRAWS % size]
