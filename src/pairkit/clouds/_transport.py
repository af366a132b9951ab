"""Entropic transport between two weighted clouds, or from one to itself. Potentials are in units of ε."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pairkit._dispatch.floats import widest
from pairkit._engine.request import run
from pairkit._kernels.prepared import PreparedKernel
from pairkit._pairs.reductions import LogSumExp, Matmul
from pairkit._pairs.shapes import batch_of
from pairkit.clouds._cloud import Cloud
from pairkit.kernels import RBF, Matern, prepared

# Step k overshoots by k / (k + this). As with Nesterov's momentum, that needs no estimate of the rate.
_RAMP = 4
# The overshoot starts again once the error has fallen so many times, or it would outgrow what the problem needs.
_RESTART = 30
# So it does if the error has not fallen in this many steps, and then in twice as many: that of an outlier, whose
# potential drifts for long, is mostly the overshoot itself.
_PATIENCE = 16
# An error that stays within this many roundings of the potentials is noise.
_ROUNDINGS = 16
# Within this, a term that underflows in float32 is far below the last place of any other.
_MOST_EXPONENT = 25


class Outcome(NamedTuple):
    error: float = 0.0  # of the marginals, in the worst set
    is_noise: bool = False  # whether rounding keeps it from falling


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

    def average(self) -> None:
        self.potential = (self.potential + self.target).mul_(0.5)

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

    def __init__(self, p: int, dtype: torch.dtype, *masses: Mass) -> None:
        self.sides = [Side(mass, other) for mass, other in zip(masses, masses[::-1], strict=True)]
        self._p, self._blur, self._dtype = p, 0.0, dtype

    def set_blur(self, blur: float) -> None:
        factor, self._blur = (self._blur / blur) ** self._p, blur
        for side in self.sides:
            side.potential, side.target = side.potential * factor, side.target * factor
        self._kernel = prepared(RBF(blur) if self._p == 2 else Matern(blur, nu=0.5))

    def step(self, averages: bool, halves: bool) -> None:
        """Moves the sides at the same time: halfway to their targets, or all the way."""
        self._aim(halves)
        for side in self.sides:
            if averages:
                side.average()
            else:
                side.potential = side.target

    def converge(self, tol: float, most: int, report: Callable[[float], None]) -> Outcome:
        """It goes on in the widest float if rounding stops it in float32."""
        least = at_restart = math.inf
        ramp, stalled, patience = 0, 0, _PATIENCE
        for _ in range(most):
            error = self._relax(ramp / (ramp + _RAMP))
            least, stalled = (error, 0) if error < least else (least, stalled + 1)
            ramp, at_restart = (1, error) if error * _RESTART < at_restart else (ramp + 1, at_restart)
            if error < tol or stalled >= patience:
                # Rounded steps may come to rest anywhere within their rounding, and then show no error.
                if max(error, rounding := self._rounding()) < tol:
                    break
                if least < _ROUNDINGS * rounding:
                    if self._dtype is (wide := widest(self.sides[0].points)):
                        return Outcome(max(error, rounding), is_noise=True)
                    self._dtype, least = wide, math.inf
                ramp, stalled, patience = 0, 0, 2 * patience
            report(math.log(min(least, 1)) / math.log(min(tol, 0.5)))
        return Outcome(error)

    def _aim(self, halves: bool = False) -> None:
        for side, other in zip(self.sides, self.sides[::-1], strict=True):
            side.aim(other, self._kernel, self._dtype, halves)

    def _relax(self, overshoot: float) -> float:
        """Both sides end up aimed at the other's present potential, so the error is that of one plan."""
        if len(self.sides) == 1:
            # This at least halves the error, at any blur.
            self.sides[0].average()
            self._aim()
        else:
            first, second = self.sides
            second.overshoot(overshoot)
            first.aim(second, self._kernel, self._dtype)
            first.overshoot(overshoot)
            second.aim(first, self._kernel, self._dtype)
        return _worst([side.error() for side in self.sides])

    def _rounding(self) -> float:
        """Of a typical exponent, and so of a marginal."""
        sizes = [side.mass.mean(side.target.abs() + 1).nan_to_num(0.0, 0.0) for side in self.sides]
        return torch.finfo(self._dtype).eps / 2 * _worst(sizes)


def _worst(by_side: list[Tensor]) -> float:
    """The largest sum among the sets. One that is NaN has no solution to wait for."""
    sums = torch.stack(by_side).sum(0).nan_to_num(0.0, math.inf)
    return sums.max().item() if sums.numel() else 0.0
