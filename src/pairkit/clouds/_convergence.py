"""Iterates one transport at one blur, until its marginals are right."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from pairkit.clouds._transport import Transport

# Step k overshoots by k / (k + this). As with Nesterov's momentum, that needs no estimate of the rate.
_RAMP = 4
# The overshoot starts again once the error has fallen so many times, or it would outgrow what the problem needs.
_RESTART = 30
# So it does if the error has not fallen in this many steps, and then in twice as many: that of an outlier, whose
# potential drifts for long, is mostly the overshoot itself.
_PATIENCE = 16
# For the same reason, a plain step is tried after every so many that overshoot.
_PROBE = 16
# An error that stays within this many roundings of the potentials is noise.
_ROUNDINGS = 16


@dataclass(order=True, frozen=True, slots=True)
class Outcome:
    error: float = 0.0  # of the marginals, in the worst set
    is_noise: bool = False  # whether rounding keeps it from falling


class _Momentum:
    """How far to overshoot, from the errors so far."""

    def __init__(self) -> None:
        self.least = self._at_restart = math.inf
        self._ramp, self._stalled, self._patience = 0, 0, _PATIENCE

    def overshoot(self) -> float:
        return self._ramp / (self._ramp + _RAMP)

    def record(self, error: float) -> None:
        self.least, self._stalled = (error, 0) if error < self.least else (self.least, self._stalled + 1)
        self._ramp += 1
        if error * _RESTART < self._at_restart:
            self._ramp, self._at_restart = 1, error

    def wants_probe(self) -> bool:
        return self._ramp % _PROBE == 0

    def is_stalled(self) -> bool:
        return self._stalled >= self._patience

    def rest(self) -> None:
        self._ramp, self._stalled, self._patience = 0, 0, 2 * self._patience


def iterate(transport: Transport, tol: float, most: int, report: Callable[[float], None]) -> Outcome:
    """It goes on in the widest float if rounding stops it in float32."""
    momentum = _Momentum()
    for left in reversed(range(most)):
        # The last step is plain, or its error would be mostly the overshoot's.
        error = transport.relax(momentum.overshoot() if left else 0.0)
        momentum.record(error)
        if error >= tol and left and momentum.wants_probe() and (plain := transport.probe(tol)) < tol:
            error = plain
        if error < tol or momentum.is_stalled():
            # Rounded steps may come to rest anywhere within their rounding, and then show no error.
            if max(error, rounding := transport.rounding()) < tol:
                break
            if min(error, momentum.least) < _ROUNDINGS * rounding:
                if not transport.widen():
                    return Outcome(max(error, rounding), is_noise=True)
                momentum.least = math.inf
            momentum.rest()
        report(_share(momentum.least, tol))
    return Outcome(error)


def _share(error: float, tol: float) -> float:
    """Of the way from an error of 1 to the tolerance."""
    return math.log(min(error, 1)) / math.log(min(tol, 0.5))
