"""Sets of different sizes, in each form that a loss takes them in."""

import torch
from torch.nn.utils.rnn import pad_sequence

import pairkit as pk

LAYOUTS = [("lengths", "lengths"), ("batch", "batch"), ("lengths", "batch"), ("batch", "lengths")]


def sets_of(sizes, width=2, shift=0.0):
    return [(torch.rand(size, width, dtype=torch.float64) + shift).requires_grad_() for size in sizes]


def laid_out(rows, layout):
    """Of the points or the weights of each set. Padding is NaN."""
    return torch.cat(rows) if layout == "batch" else pad_sequence(rows, batch_first=True, padding_value=torch.nan)


def ragged(sets, layout):
    lengths = torch.tensor([len(points) for points in sets])
    sizes = {"batch": torch.repeat_interleave(lengths)} if layout == "batch" else {"lengths": lengths}
    return pk.Ragged(laid_out(sets, layout), **sizes)


def with_gradients(values, inputs):
    """Each value has an incoming gradient of its own, which is 0 for NaN."""
    upstream = torch.arange(1, values.numel() + 1).view(values.shape).to(values) * ~values.isnan()
    return values, *torch.autograd.grad(values, inputs, upstream, materialize_grads=True)
