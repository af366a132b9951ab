"""Entropic transport between two weighted clouds, or from one to itself. Potentials are in units of ε."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

from pairkit._dispatch.floats import widest
from pairkit._engine.request import run
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.reductions import LogSumExp, Matmul
from pairkit._pairs.shapes import batch_of
from pairkit.clouds._cloud import Cloud
from pairkit.kernels import RBF, Matern, prepared

# Within this, a term that underflows in float32 is far below the last place of any other.
_MOST_EXPONENT = 25


class Mass:
    """A cloud with a weight for each row."""

    def __init__(self, cloud: Cloud, weights: Tensor, needs_gradient: bool) -> None:
        self.cloud, self.needs_gradient = cloud, needs_gradient
        # A sum of the weights themselves could overflow.
        self._rows = max(weights.shape[-1], 1)
        self._total = cloud.sums(weights / self._rows)
        self.is_empty, total = self._total == 0, cloud.spread(self._total)
        self.shares = torch.where(total == 0, 0, weights / self._rows / total)
        self.counts, self.logs = self.shares != 0, self.shares.log()

    def mean(self, by_row: Tensor) -> Tensor:
        return self.cloud.sums(torch.where(self.counts, self.shares * by_row, 0))

    def weights_gradient(self, of_shares: Tensor) -> Tensor:
        return (of_shares - self.cloud.spread(self.mean(of_shares))) / self.cloud.spread(self._total) / self._rows


class Side:
    """One mass's part in a transport: its potential, and the one that would make its marginal right."""

    def __init__(self, mass: Mass, other: Mass) -> None:
        self.mass, self._pairs = mass, mass.cloud.pairs_with(other.cloud)
        batch = batch_of([part for one in (mass, other) for part in (one.cloud.points, one.shares.unsqueeze(-1))])
        # Each set has its own gradient, even of points that they share.
        self.points = mass.cloud.points.detach().expand(*batch, -1, -1).requires_grad_(mass.needs_gradient)
        self.potential = self.target = self._recorded = mass.shares.new_zeros(self.points.shape[:-1])

    def aim(self, other: "Side", kernel: PreparedKernel, dtype: torch.dtype, halves: bool = False) -> None:
        """One pass over the pairs. If it `halves` those of a mass with itself, it gives no gradient."""
        bias = torch.where(other.mass.counts, other.mass.logs + other.potential, -math.inf).unsqueeze(-1)
        with torch.set_grad_enabled(not halves):
            (only,) = kernel.passes(self.points.to(dtype), other.mass.cloud.points.to(dtype), {}, logarithm=True)
            if halves and other is self and bias.numel() and bias.abs().max() < _MOST_EXPONENT:
                # A product takes only a triangle. Each row's own term keeps its sum from underflowing.
                sums = run(replace(only, x2=None).operation(self._pairs, Matmul(bias.exp()), widest(bias)))
                self.target = -sums.squeeze(-1).log()
                return
            self._recorded = torch.add(*run(only.operation(self._pairs, LogSumExp(bias), widest(bias))).unbind(-1))
        self.target = -self._recorded.detach()

    def midway(self) -> Tensor:
        return (self.potential + self.target).mul_(0.5)

    def replace(self, sets: Tensor, potential: Tensor | float) -> None:
        self.potential = torch.where(self.mass.cloud.spread(sets), potential, self.potential)

    def overshoot(self, factor: float) -> None:
        """The dual objective falls exponentially above the target. With the logarithm, no factor below 1 lowers it."""
        step = self.target - self.potential
        self.potential = self.target.add(torch.where(step > 0, step.log1p(), step), alpha=factor)

    def error(self) -> Tensor:
        """Of each set's marginal, in L1."""
        return self.mass.mean((self.potential - self.target).expm1().abs())

    def cost(self) -> Tensor:
        """Its part of the dual objective. In the mean of the two, the error of the first order cancels."""
        return self.mass.mean(self.potential + self.target) / 2

    def points_gradient(self, factor: float) -> Tensor:
        """Of the mean target times a factor, from the last pass."""
        upstream = (-factor * self.mass.shares).expand_as(self._recorded)
        return torch.autograd.grad(self._recorded, self.points, upstream)[0]


class Transport:
    """Of one mass to itself, it has one side."""

    def __init__(self, p: int, blur: float, dtype: torch.dtype, *masses: Mass) -> None:
        self.sides = [Side(mass, other) for mass, other in zip(masses, masses[::-1], strict=True)]
        self._p, self._blur, self._dtype, self._kernel = p, blur, dtype, _gibbs(p, blur)

    def set_blur(self, blur: float) -> None:
        factor, self._blur, self._kernel = (self._blur / blur) ** self._p, blur, _gibbs(self._p, blur)
        for side in self.sides:
            side.potential, side.target = side.potential * factor, side.target * factor

    def widen(self) -> bool:
        """Goes on in the widest float, and tells whether that is a change."""
        before, self._dtype = self._dtype, widest(self.sides[0].points)
        return before is not self._dtype

    def step(self, averages: bool, halves: bool, afresh: Tensor | None) -> None:
        """Moves the sides at once: halfway to their targets, or all the way, as do sets that start `afresh`."""
        if afresh is not None:
            for side in self.sides:
                side.replace(afresh, 0.0)
        self._aim(halves)
        for side in self.sides:
            side.potential = side.midway() if averages else side.target
            if afresh is not None:
                side.replace(afresh, side.target)

    def probe(self, tol: float) -> float:
        """The error after a plain step, which is taken back unless that is below `tol`."""
        before = [copy.copy(side) for side in self.sides]
        if (error := self.relax(0.0)) >= tol:
            self.sides = before
        return error

    def relax(self, overshoot: float) -> float:
        """Both sides end up aimed at the other's present potential, so the error is that of one plan."""
        if len(self.sides) == 1:
            # This at least halves the error, at any blur.
            self.sides[0].potential = self.sides[0].midway()
            self._aim()
        else:
            first, second = self.sides
            second.overshoot(overshoot)
            first.aim(second, self._kernel, self._dtype)
            first.overshoot(overshoot)
            second.aim(first, self._kernel, self._dtype)
        return _worst([side.error() for side in self.sides])

    def rounding(self) -> float:
        """Of a typical exponent, and so of a marginal."""
        sizes = [side.mass.mean(side.target.abs() + 1).nan_to_num(0.0, 0.0) for side in self.sides]
        return torch.finfo(self._dtype).eps / 2 * _worst(sizes)

    def _aim(self, halves: bool = False) -> None:
        for side, other in zip(self.sides, self.sides[::-1], strict=True):
            side.aim(other, self._kernel, self._dtype, halves)


def _gibbs(p: int, blur: float) -> PreparedKernel:
    return prepared(RBF(blur) if p == 2 else Matern(blur, nu=0.5))


def _worst(by_side: list[Tensor]) -> float:
    """The largest sum among the sets. One that is NaN has no solution to wait for."""
    sums = torch.stack(by_side).sum(0).nan_to_num(0.0, math.inf)
    return sums.max().item() if sums.numel() else 0.0
