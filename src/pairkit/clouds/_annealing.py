"""Solves the three transports of a Sinkhorn divergence, as the blur falls from the clouds' diameter."""

import math
from collections.abc import Callable, Sequence

from pairkit.clouds._convergence import Outcome, iterate
from pairkit.clouds._extent import diameters_of
from pairkit.clouds._transport import Transport

# What a larger blur leaves unsolved takes far longer at the next, so it too is held to a multiple of the tolerance.
_SLACK, _FINEST = 4, 1e-3
# Where the clouds span more blurs than this, the last would not make up for any slack.
_MOST_WITH_SLACK = 512
# Each halving of the blur doubles what rounding has left in the potentials. So until the blur is within this many
# times a set's own diameter, the set starts afresh at each step.
_FAR = 1024


def blurs_down_to(blur: float, diameter: float) -> list[float]:
    """Each is half the one before."""
    diameter = diameter or blur
    halvings = math.ceil(math.log2(diameter) - math.log2(blur))
    return [diameter, *[math.ldexp(diameter, -count) for count in range(halvings)], blur]


def anneal(transports: Sequence[Transport], blurs: Sequence[float], report: Callable[[float], None]) -> None:
    """GeomLoss's schedule: an averaged step at each blur, between a full one at the first and one at the last."""
    steps = [(blurs[0], False), *[(blur, True) for blur in blurs], (blurs[-1], False)]
    # Equal clouds give exactly 0 if all three transports round alike.
    first, second = [side.mass.mean(side.mass.cloud.points.sum(-1)) for side in transports[0].sides]
    differ = not (first == second).any()
    # Each transport's, if any step has need of them.
    has_far = blurs[0] > _FAR * blurs[-1]
    diameters = [diameters_of([side.mass for side in one.sides]) for one in transports if has_far]
    for done, (blur, averages) in enumerate(steps, 1):
        for number, transport in enumerate(transports):
            transport.set_blur(blur)
            afresh = diameters[number] < blur / _FAR if blur > _FAR * blurs[-1] else None
            transport.step(averages, halves=differ and done < len(steps), afresh=afresh)
        report(done / len(steps))


def converge(
    transports: Sequence[Transport], blurs: Sequence[float], tol: float, most: int, report: Callable[[float], None]
) -> Outcome:
    """The worst at the last blur. Only the first transport is annealed: that of a mass to itself has no need."""
    slack = _SLACK if blurs[0] <= _MOST_WITH_SLACK * blurs[-1] else 1
    coarse = [(transports[0], blur, max(slack * tol, _FINEST), 1 + most // 2) for blur in blurs[1:-1]]
    stages = coarse + [(transport, blurs[-1], tol, most) for transport in transports]
    outcomes: list[Outcome] = []
    for transport, blur, wanted, steps in stages:
        transport.set_blur(blur)
        outcomes.append(iterate(transport, wanted, steps, lambda share: report((len(outcomes) + share) / len(stages))))
    return max(outcomes[len(coarse) :])
