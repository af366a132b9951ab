"""The kinds of label that grouped_mmd2 takes."""

import datetime
import math

import naive
import numpy as np
import pandas as pd
import pytest
import torch

import pairkit as pk

# Text that would be equal as numbers, without case, or once trimmed.
NAMES = np.array(["1", "01", "1.0", " 1", "nan", "None", "", "é", "É"], dtype=object)
BIG = 2**53

COLUMNS = {
    "list": lambda codes: NAMES[codes].tolist(),
    "tuple": lambda codes: tuple(NAMES[codes]),
    "objects": lambda codes: NAMES[codes],
    "unicode": lambda codes: NAMES[codes].astype(str),
    "bytes": lambda codes: np.char.encode(NAMES[codes].astype(str)),
    "series": lambda codes: pd.Series(NAMES[codes], index=np.arange(len(codes))[::-1]),
    "string series": lambda codes: pd.Series(NAMES[codes], dtype="string"),
    "index": lambda codes: pd.Index(NAMES[codes]),
    "categorical": lambda codes: pd.Categorical.from_codes(codes, [*NAMES, "unused"]),
    "categorical series": lambda codes: pd.Series(NAMES[codes], dtype="category"),
    "categorical numbers": lambda codes: pd.Categorical(codes),
    "intervals": lambda codes: pd.cut(codes, np.arange(10) - 0.5),
    "dates": lambda codes: pd.Series(np.datetime64("2020-01-01") + codes),
    "frame": lambda codes: pd.DataFrame({"name": NAMES[codes]}),
    "text beside numbers": lambda codes: [["1", 1, b"1", "2", 2, 2.5, "2.5", "True", "1\0"][code] for code in codes],
    "large objects": lambda codes: (BIG + codes).astype(object),
    "large beside a float": lambda codes: [BIG + code if code else 0.5 for code in codes.tolist()],
}
if hasattr(np.dtypes, "StringDType"):
    COLUMNS["variable width"] = lambda codes: NAMES[codes].astype(np.dtypes.StringDType())

TABLES = {
    "tensor": torch.tensor,
    "floats": lambda codes: torch.tensor(codes) / 4 - 1,
    "far apart": lambda codes: (codes - 1) * (2**63 - 1),
    "large codes": lambda codes: codes * (2**30 - 1),
    "rows": lambda codes: [(NAMES[a], b, NAMES[c]) for a, b, c in codes.tolist()],
    "unicode": lambda codes: NAMES[codes].astype(str),
    "frame": lambda codes: pd.DataFrame(
        {"a": NAMES[codes[:, 0]], "b": BIG + codes[:, 1], "c": pd.Categorical(NAMES[codes[:, 2]])}
    ),
    "frame of numbers": lambda codes: pd.DataFrame({"a": codes[:, 0] / 2, "b": BIG + codes[:, 1], "c": codes[:, 2]}),
}


def assert_groups_as(labels, codes):
    """Both as groups and as strata."""
    z, halves = torch.randn(len(codes), 2).double().requires_grad_(), [0, 1] * (len(codes) // 2)
    for ours, expected in [
        (pk.grouped_mmd2(z, labels, pk.RBF(), strata=halves), naive.grouped_mmd2(z, codes, naive.rbf, halves)),
        (pk.grouped_mmd2(z, halves, pk.RBF(), strata=labels), naive.grouped_mmd2(z, halves, naive.rbf, codes)),
    ]:
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(*[torch.autograd.grad(value, z) for value in (ours, expected)])


@pytest.mark.parametrize("kind", COLUMNS)
def test_one_column(kind):
    codes = torch.randperm(20).numpy() % len(NAMES)
    assert_groups_as(COLUMNS[kind](codes), codes.tolist())


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("route", ["cpu", "torch"])
def test_several_columns(kind, route):
    codes = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1], [2, 2, 2], [1, 2, 0]])[torch.randperm(20) % 6]
    with pk.backend(route):
        assert_groups_as(TABLES[kind](codes), list(map(tuple, codes.tolist())))


def test_equal_numbers_are_one_label_beside_text():
    assert_groups_as([1, 1.0, True, np.int8(1), "1", np.str_("1"), 0.0, -0.0], [0, 0, 0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize("kind", ["list", "series"])
def test_text_in_a_compiled_function(kind):
    z, codes = torch.randn(6, 2), np.arange(6) % 3
    labels = COLUMNS[kind](codes)
    compiled = torch.compile(lambda z: pk.grouped_mmd2(z, labels, pk.RBF()), backend="eager")
    torch.testing.assert_close(compiled(z), pk.grouped_mmd2(z, codes, pk.RBF()))


MISSING = {
    "None": ["a", None],
    "None beside a number": [1, None],
    "NaN": ["a", math.nan],
    "NaN of float32": ["a", np.float32("nan")],
    "NaN beside a number": [1, math.nan],
    "NA": ["a", pd.NA],
    "NaT": pd.Series([datetime.datetime(2020, 1, 1), pd.NaT]),
    "NaT of NumPy": np.array(["2020-01-01", "NaT"], "datetime64[ns]"),
    "objects": np.array(["a", None]),
    "series": pd.Series(["a", None]),
    "string series": pd.Series(["a", None], dtype="string"),
    "nullable integers": pd.Series([1, None], dtype="Int64"),
    "nullable booleans": pd.Series([True, None], dtype="boolean"),
    "categorical": pd.Categorical(["a", None]),
    "categorical numbers": pd.Categorical([1, None]),
    "frame": pd.DataFrame({"a": ["a", "b"], "b": [1, math.nan]}),
    "tensor": torch.tensor([[0, 1], [0, math.nan]]),
}


@pytest.mark.parametrize("kind", MISSING)
def test_a_missing_label_raises(kind):
    with pytest.raises(ValueError, match=r"groups holds .*, a missing label"):
        pk.grouped_mmd2(torch.eye(2), MISSING[kind], pk.RBF())
    with pytest.raises(ValueError, match=r"strata holds .*, a missing label"):
        pk.grouped_mmd2(torch.eye(2), [0, 1], pk.RBF(), strata=MISSING[kind])


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        (["a", "b", "c"], ValueError, r"groups has shape \(3,\)"),
        ([[["a"]], [["b"]]], ValueError, r"groups has shape \(2, 1, 1\)"),
        (torch.empty(2, 0), ValueError, r"groups has shape \(2, 0\)"),
        ("ab", TypeError, "groups is a str"),
        ({"a", "b"}, TypeError, "groups is a set"),
        ([("a", "b"), ("a",)], TypeError, "rectangular"),
        ([torch.tensor(1), "a"], TypeError, "groups is a str"),
        ([1j, 2j], TypeError, "complex"),
        (np.ma.array(["a", "b"], mask=[0, 1]), TypeError, "masked"),
    ],
)
def test_what_is_no_label_for_each_row_raises(labels, error, message):
    with pytest.raises(error, match=message):
        pk.grouped_mmd2(torch.eye(2), labels, pk.RBF())
