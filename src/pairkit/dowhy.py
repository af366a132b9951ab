"""A fast regulariser for DoWhy's CACM. Importing this module does not import DoWhy."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pairkit._inputs.arguments import warn
from pairkit.kernels import RBF
from pairkit.statistics._groups import arranged, combined, label_columns
from pairkit.statistics._mmd import grouped_mmd2, mmd2

__all__ = ["accelerate"]

_Model = TypeVar("_Model")
_ALGORITHMS = "dowhy.causal_prediction.algorithms"
_MATCHED_VERSION = ["0", "14"]
_METHODS = {"mmd", "conditional_reg", "unconditional_reg"}


def accelerate(model: _Model) -> _Model:
    """Gives a DoWhy `CACM` model a faster regulariser, which computes the penalties of DoWhy 0.14.

    Only `model.CACMRegularizer` changes. The model can still be pickled and copied, and keeps its `state_dict`.

    Formula:
        ```text
        penalty = grouped_mmd2(logits of all environments, groups, RBF(gamma=gamma), strata=strata)
        ```

    Args:
        model: An instance of `dowhy.causal_prediction.algorithms.cacm.CACM`.

    Returns:
        The same model.

    Raises:
        TypeError: If `model` is not a `CACM`, or if its regulariser has been customised.

    Warns:
        UserWarning: If the installed DoWhy is not version 0.14.

    Notes:
        - A second call does nothing. A model whose `kernel_type` is not `"gaussian"` keeps DoWhy's own penalty.
        - A checkpoint holds no regulariser, so call this again after `load_from_checkpoint`.
        - As in DoWhy, rows that have the same attribute but are in two environments are two groups.
        - As in DoWhy, an `E_conditioned` of 0 or None acts as True for an attribute in `E_eq_A`, and as False for the
          others.
        - As in DoWhy, a batch with no pair of groups gives the integer 0, and stays out of the logged mean.
        - As in DoWhy, `conditional_reg` numbers the combinations of several conditioning variables by each
          environment's largest values. Where those differ, `E_conditioned=False` compares unlike combinations. `CACM`
          itself conditions only on the target, so it is not affected.
        - A training step raises `ValueError` for a `gamma` of 0 or less, which DoWhy accepts; for an attribute that is
          NaN, where DoWhy gives a penalty of NaN; and for an environment with no rows, where DoWhy fails or gives a
          loss of NaN.
        - With `"causal"` or `"sel"`, a step raises `ValueError` for negative targets and `TypeError` for float ones.
          DoWhy fails on both too.

    Examples:
        >>> from pairkit.dowhy import accelerate
        >>> model = accelerate(CACM(network, attr_types=["causal"]))  # doctest: +SKIP
        >>> accelerate(torch.nn.Linear(2, 2))
        Traceback (most recent call last):
        TypeError: model is a Linear; it must be an instance of ...CACM
    """
    # Whoever has such a model has imported its module.
    cacm = sys.modules.get(f"{_ALGORITHMS}.cacm")
    if cacm is None or not isinstance(model, cacm.CACM):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"model is {given}; it must be an instance of {_ALGORITHMS}.cacm.CACM")
    stock = model.CACMRegularizer
    if isinstance(stock, Regularizer):
        return model
    if type(stock) is not cacm.Regularizer or _METHODS & vars(stock).keys():
        raise TypeError(
            f"model.CACMRegularizer is a customised {type(stock).__name__}, whose penalty would be lost; only DoWhy's "
            "own can be replaced, so call pairkit.grouped_mmd2 in yours"
        )
    if stock.kernel_type == "gaussian":
        version = sys.modules["dowhy"].__version__
        if version.split(".")[:2] != _MATCHED_VERSION:
            warn(f"the model now has the penalties of DoWhy 0.14, which may differ from those of your DoWhy {version}")
        model.CACMRegularizer = Regularizer(stock.E_conditioned, stock.ci_test, stock.kernel_type, stock.gamma)
        vars(model.CACMRegularizer).update(vars(stock))
    return model


class Regularizer:
    """Has the attributes and methods of DoWhy's, under the same names. Pickled models name this class."""

    def __init__(self, E_conditioned: Any, ci_test: str, kernel_type: str | None, gamma: float | Tensor) -> None:
        self.E_conditioned, self.ci_test, self.kernel_type, self.gamma = E_conditioned, ci_test, kernel_type, gamma

    def mmd(self, x: Tensor, y: Tensor) -> Tensor:
        if self.kernel_type != "gaussian":
            return self._stock().mmd(x, y)
        # DoWhy's means run over batch dimensions too.
        return mmd2(x, y, RBF(gamma=self.gamma)).mean()

    def unconditional_reg(
        self, classifs: Sequence[Tensor], attribute_labels: Sequence[Tensor], num_envs: int, E_eq_A: bool = False
    ) -> Tensor | int:
        if self.kernel_type != "gaussian":
            return self._stock().unconditional_reg(classifs, attribute_labels, num_envs, E_eq_A)
        if self._is_off(E_eq_A):
            return 0
        logits, sizes, environment = _pooled(classifs, num_envs)
        if E_eq_A:
            return self._penalty(logits, [environment], [])
        return self._by_attribute(logits, environment, _attribute(attribute_labels, sizes), [])

    def conditional_reg(
        self,
        classifs: Sequence[Tensor],
        attribute_labels: Sequence[Tensor],
        conditioning_subset: Sequence[Sequence[Tensor]],
        num_envs: int,
        E_eq_A: bool = False,
    ) -> Tensor | int:
        if self.kernel_type != "gaussian":
            return self._stock().conditional_reg(classifs, attribute_labels, conditioning_subset, num_envs, E_eq_A)
        if self._is_off(E_eq_A):
            return 0
        logits, sizes, environment = _pooled(classifs, num_envs)
        # Unlike the unconditional penalty, this one splits an environment by its attribute even with E_eq_A.
        attribute = _attribute(attribute_labels, sizes)
        return self._by_attribute(logits, environment, attribute, [_condition(conditioning_subset, sizes)])

    def _is_off(self, E_eq_A: bool) -> bool:
        # DoWhy tests identity here and truth elsewhere, so 0 and None also turn the penalty off.
        return E_eq_A and self.E_conditioned is not False

    def _by_attribute(
        self, logits: Tensor, environment: Tensor, attribute: Tensor, given: list[Tensor]
    ) -> Tensor | int:
        if self.E_conditioned:
            return self._penalty(logits, [attribute], [environment, *given])
        # DoWhy never pools the rows that have one attribute in different environments.
        return self._penalty(logits, [environment, attribute], given)

    def _penalty(self, logits: Tensor, groups: list[Tensor], strata: list[Tensor]) -> Tensor | int:
        group = combined(groups)
        penalty = grouped_mmd2(logits, group, RBF(gamma=self.gamma), strata=torch.stack(strata, 1) if strata else None)
        # Without a pair DoWhy gives the integer, which keeps that step out of the mean that CACM logs.
        has_no_pair = penalty.item() == 0 and len(arranged(group, strata)[0]) == 0
        return 0 if has_no_pair else penalty

    def _stock(self) -> Any:
        """For a `kernel_type` that was changed after `accelerate`."""
        from dowhy.causal_prediction.algorithms import regularization

        return regularization.Regularizer(self.E_conditioned, self.ci_test, self.kernel_type, self.gamma)


def _pooled(classifs: Sequence[Tensor], count: int) -> tuple[Tensor, list[int], Tensor]:
    """The rows of all environments, how many each has, and the environment of each row."""
    parts = [classifs[index] for index in range(count)]
    if not parts or any(part.ndim != 2 or len(part) == 0 for part in parts):
        shapes = [tuple(part.shape) for part in parts]
        raise ValueError(f"classifs has shapes {shapes}; each environment must be (rows, outputs), and not empty")
    environment = [part.new_full(part.shape[:1], index, dtype=torch.int64) for index, part in enumerate(parts)]
    return torch.cat(parts), [len(part) for part in parts], torch.cat(environment)


def _columns(name: str, parts: Sequence[Tensor], sizes: list[int]) -> list[Tensor]:
    """Each environment's labels, as (rows, columns)."""
    parts = [parts[index] for index in range(len(sizes))]
    if any(part.ndim not in (1, 2) or len(part) != size for part, size in zip(parts, sizes, strict=True)):
        raise ValueError(f"{name} has shapes {[tuple(p.shape) for p in parts]}, but the environments have {sizes} rows")
    return [part.reshape(len(part), -1) for part in parts]


def _attribute(attribute_labels: Sequence[Tensor], sizes: list[int]) -> Tensor:
    parts = _columns("attribute_labels", attribute_labels, sizes)
    if any(part.shape[1] != 1 for part in parts):
        raise ValueError("attribute_labels has several columns; pass one attribute at a time, as CACM does")
    if len({part.dtype for part in parts}) > 1:
        # Joining would round integers to the type of the floats beside them.
        parts = [part.double() for part in parts]
    attribute = torch.cat(parts)
    return label_columns("attribute_labels", attribute, attribute)[0]


def _condition(conditioning_subset: Sequence[Sequence[Tensor]], sizes: list[int]) -> Tensor:
    """The number that DoWhy gives to each row's combination of the conditioning variables."""
    variables = [_columns("conditioning_subset", variable, sizes) for variable in conditioning_subset]
    if not variables:
        raise ValueError("conditioning_subset is empty; call unconditional_reg")
    numbers = []
    for parts in zip(*variables, strict=True):
        digits = torch.cat(parts, 1)
        if digits.is_floating_point():
            raise TypeError(f"conditioning_subset (the targets) has dtype {digits.dtype}; DoWhy needs integers")
        if digits.min() < 0:
            raise ValueError("conditioning_subset (the targets) holds a negative label, which DoWhy refuses")
        # Each environment has its own bases, so with several variables a number's meaning may differ between them.
        *lower, number = digits.long().unbind(1)
        for digit in reversed(lower):
            number = digit + number * (digit.max() + 1)
        numbers.append(number)
    return torch.cat(numbers)
