"""The values of a tile of pairs. It has the program's own points as its columns, and their partners as its rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pairkit._backends.triton.factors import factors_of, product_of
from pairkit._backends.triton.features import Pairs, hold
from pairkit._backends.triton.launch import Inputs
from pairkit._backends.triton.places import Sizes, lines, locate, wide
from pairkit._backends.triton.profiles import load_settings


class Panel(NamedTuple):
    """What stays the same while a program's own points meet one tile of partners after another."""

    entry: Any
    columns: Any
    own: Any
    held: Any
    parameter: Any
    settings: Any


@triton.jit
def open_panel(inputs: Inputs, sizes: Sizes, entry: tl.tensor, columns: tl.tensor, S: tl.constexpr) -> Panel:
    pointers = lines(inputs.own, inputs.batch, entry, columns, sizes.own)
    parameter, settings = 0, ()
    if inputs.parameter is not None:
        parameter = tl.load(inputs.parameter)
    if inputs.params is not None:
        settings = load_settings(locate(inputs.params, inputs.batch, entry), inputs.params.row, inputs.params.column, S)
    return Panel(entry, columns, pointers, hold(pointers, wide(inputs.own.column), S), parameter, settings)


@triton.jit
def locate_weights(inputs: Inputs, entry: tl.tensor) -> tl.tuple:
    """Their address and step, if there are any."""
    if inputs.weights is None:
        return wide(0), wide(0)
    else:
        return locate(inputs.weights, inputs.batch, entry), wide(inputs.weights.column)


@triton.jit
def tile_pairs(inputs: Inputs, sizes: Sizes, panel: Panel, rows: tl.tensor, S: tl.constexpr) -> Pairs:
    partners = lines(inputs.partners, inputs.batch, panel.entry, rows, sizes.partners)
    weights, weight_step = locate_weights(inputs, panel.entry)
    steps = (wide(inputs.own.column), wide(inputs.partners.column), weight_step)
    return Pairs(panel.own, partners, weights, *steps, sizes.d, panel.parameter, 0, panel.held)


@triton.jit
def _measure_factor(pairs: Pairs, FOR_SLOPES: tl.constexpr, INDEX: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    F: tl.constexpr = S.parts[INDEX]
    return F.measure.evaluate(pairs, FOR_SLOPES and F.measure.radial is None, F)


@triton.jit
def measure_factors(pairs: Pairs, FOR_SLOPES: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Each factor's measures; and what each keeps for its slopes, unless it is radial."""
    measured, kept = (), ()
    for index in tl.static_range(len(S.parts)):
        values, for_slopes = _measure_factor(pairs, FOR_SLOPES, index, S)
        measured += (values,)  # type: ignore[assignment]
        kept += (for_slopes,)  # type: ignore[assignment]
    return measured, kept


@triton.jit
def tile_measures(inputs: Inputs, sizes: Sizes, panel: Panel, rows: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A tile for each factor."""
    if inputs.measured is None:
        return measure_factors(tile_pairs(inputs, sizes, panel, rows, S), False, S)[0]
    else:
        line = locate(inputs.measured, inputs.batch, panel.entry) + wide(rows - sizes.begin) * inputs.measured.row
        inside = (rows < sizes.partners) & (panel.columns < sizes.own)
        return (tl.load(line + wide(panel.columns) * inputs.measured.column, inside, 1.0),)


@triton.jit
def with_profile(measured: tl.tuple, panel: Panel, S: tl.constexpr) -> tl.tensor:
    if len(S.terms) > 0:
        return product_of(factors_of(measured, panel.settings, S), S)
    else:
        return measured[0]


@triton.jit
def tile_values(inputs: Inputs, sizes: Sizes, panel: Panel, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The distances or kernel values."""
    return with_profile(tile_measures(inputs, sizes, panel, rows, S), panel, S)
