"""Solves the three transports of a Sinkhorn divergence, as the blur falls from the clouds' diameter."""

import math
import sys
from collections.abc import Callable, Sequence

import torch

from pairkit._pairs.arithmetic import widen
from pairkit.clouds._transport import Mass, Outcome, Transport

# What a larger blur leaves unsolved takes far longer at the next, so it too is held to a multiple of the tolerance.
_SLACK, _FINEST = 4, 1e-3


def blurs_down_to(blur: float, masses: Sequence[Mass]) -> list[float]:
    """Each is half the one before, from the diagonal of the box around all the sets."""
    lows, highs = [], []
    for mass in masses:
        points, counts = mass.cloud.points, mass.counts.unsqueeze(-1)
        if (kept := counts & points.isfinite()).numel():
            lows.append(torch.where(kept, points, math.inf).flatten(0, -2).amin(0))
            highs.append(torch.where(kept, points, -math.inf).flatten(0, -2).amax(0))
    sides = (widen(torch.stack(highs).amax(0)) - widen(torch.stack(lows).amin(0))).clamp(min=0).tolist() if lows else []
    diameter = min(math.hypot(*sides), sys.float_info.max) or blur
    halvings = math.ceil(math.log2(diameter) - math.log2(blur))
    return [diameter, *[math.ldexp(diameter, -count) for count in range(halvings)], blur]


def anneal(transports: Sequence[Transport], blurs: Sequence[float], report: Callable[[float], None]) -> None:
    """GeomLoss's schedule: an averaged step at each blur, between a full one at the first and one at the last."""
    steps = [(blurs[0], False), *[(blur, True) for blur in blurs], (blurs[-1], False)]
    # Equal clouds give exactly 0 if all three transports round alike.
    first, second = [side.mass.mean(side.mass.cloud.points.sum(-1)) for side in transports[0].sides]
    differ = not (first == second).any()
    for done, (blur, averages) in enumerate(steps, 1):
        for transport in transports:
            transport.set_blur(blur)
            transport.step(averages, halves=differ and done < len(steps))
        report(done / len(steps))


def converge(
    transports: Sequence[Transport], blurs: Sequence[float], tol: float, most: int, report: Callable[[float], None]
) -> Outcome:
    """The worst at the last blur. Only the first transport is annealed: that of a mass to itself has no need."""
    coarse = [(transports[0], blur, max(_SLACK * tol, _FINEST), 1 + most // 4) for blur in blurs[1:-1]]
    stages = coarse + [(transport, blurs[-1], tol, most) for transport in transports]
    outcomes: list[Outcome] = []
    for transport, blur, wanted, steps in stages:
        transport.set_blur(blur)
        outcomes.append(transport.converge(wanted, steps, lambda share: report((len(outcomes) + share) / len(stages))))
    return max(outcomes[len(coarse) :])
