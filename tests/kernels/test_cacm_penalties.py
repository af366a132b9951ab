"""The manual's translations of CACM's penalties, against their definitions as loops."""

import itertools
import re
from functools import partial
from pathlib import Path

import naive
import pytest
import torch

import pairkit as pk

MANUAL = (Path(__file__).parents[2] / "docs" / "mmd.md").read_text()


def by_definition(z, environment, attribute, label, conditional, within_environments):
    """Each environment splits its rows into cells. Cells are compared if they agree on what is conditioned on."""
    cells = {}
    for row, e, a, y in zip(z, environment.tolist(), attribute.tolist(), label.tolist(), strict=True):
        cells.setdefault((e, a, y if conditional else None), []).append(row)
    total = z.new_zeros(())
    for (first, rows), (second, others) in itertools.combinations(cells.items(), 2):
        if first[2] == second[2] and (first[0] == second[0] or not within_environments):
            total += naive.mmd2(torch.stack(rows), torch.stack(others), partial(naive.rbf, lengthscale=2.0))
    return total


def by_the_manual(z, columns, conditional, within_environments):
    method = "conditional_reg" if conditional else "unconditional_reg"
    cells = re.search(rf"^\| `{method}`.*\| {within_environments} \|(.*)\|(.*)\|$", MANUAL, re.M).groups()
    groups, strata = ([column for name, column in columns.items() if name in cell] for cell in cells)
    together = torch.stack(groups, 1).unique(dim=0, return_inverse=True)[1]
    return pk.grouped_mmd2(z, together, pk.RBF(gamma=0.125), strata=torch.stack(strata, 1) if strata else None)


@pytest.mark.parametrize("attribute_is_environment", [False, True])
@pytest.mark.parametrize("within_environments", [False, True])
@pytest.mark.parametrize("conditional", [False, True])
def test_each_mode(conditional, within_environments, attribute_is_environment):
    z, (environment, attribute, label) = torch.randn(60, 3).double(), torch.randint(3, (3, 60))
    attribute = environment if attribute_is_environment else attribute
    columns = {"environment": environment, "attribute": attribute, "label": label}
    expected = by_definition(z, environment, attribute, label, conditional, within_environments)
    torch.testing.assert_close(by_the_manual(z, columns, conditional, within_environments), expected)
