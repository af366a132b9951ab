"""What all records share: a name, and fields that are either tensors or settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self, dataclass_transform

from torch import Tensor


@dataclass_transform(field_specifiers=(dataclasses.field,))
class Record:
    """A dataclass that is never modified. A direct subclass is a family, and a named one is a kind of that family.

    Exported programs store the names of kinds and fields, so those never change. A new field needs a default.
    """

    name: ClassVar[str]
    kinds: ClassVar[dict[str, type[Any]]]
    fields: ClassVar[tuple[str, ...]]
    # Each is a matrix after its batch dimensions, which broadcast. No two families share a field's name.
    tensor_fields: ClassVar[tuple[str, ...]]
    # The fields that are numbers, and their types.
    settings: ClassVar[dict[str, type]]

    def __init_subclass__(cls, name: str = "") -> None:
        # Frozen ones take twice as long to make, which small calls notice.
        made: Any = dataclasses.dataclass(unsafe_hash=True)(cls)
        types = {field.name: field.type for field in dataclasses.fields(made)}
        cls.fields = tuple(types)
        cls.tensor_fields = tuple(field for field, kind in types.items() if kind in (Tensor, Tensor | None))
        cls.settings = {field: kind for field, kind in types.items() if kind in (bool, int, float)}
        if Record in cls.__bases__:
            cls.kinds = {}
        if name in cls.kinds:
            raise TypeError(f"{cls.__name__} is named {name!r}, and so is {cls.kinds[name].__name__}")
        # A subclass must not pass for its parent.
        cls.name = name
        if name:
            cls.kinds[name] = cls

    @classmethod
    def named(cls, name: str) -> type[Self]:
        if name not in cls.kinds:
            raise ValueError(f"this version of pairkit has no {cls.__name__} named {name!r}; upgrade it")
        return cls.kinds[name]

    def holding(self, tensors: Mapping[str, Any]) -> Self:
        """The same, with these tensors in place of those of their names."""
        for field in self.tensor_fields:
            if field in tensors:
                return type(self)(**{f: tensors[f] if f in tensors else getattr(self, f) for f in self.fields})
        return self
