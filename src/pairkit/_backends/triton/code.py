"""How jit functions reach a generic kernel as compile-time values, and stay in Triton's cache keys."""

import dataclasses
import functools
import hashlib
from typing import Any, TypeAlias, dataclass_transform

# A function under `triton.jit`.
Jit: TypeAlias = Any


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(dataclasses.field,))
class Code:
    """A frozen dataclass of jit functions and facts.

    Triton keys a kernel by the text of its compile-time arguments, and the text of a nested jit function is only
    its name: after an edit, the disk cache would serve the old kernel. So the text of this holds each function's
    own key, which covers its source and all that it calls.

    In Triton 3.6, a field that is not a number or a function must pass through a `tl.constexpr` variable before it
    is an argument, and so must the length of a `static_range`.

    A field that only the host reads may be declared with `repr=False`, and must be if it is a plain function,
    whose text differs between processes. No field may be called `value` or `type`, which Triton takes for its own.
    """

    def __init_subclass__(cls) -> None:
        # Each launch hashes it, which is quickest by identity.
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}_{self._digest}"

    @functools.cached_property
    def _digest(self) -> str:
        described: Any = self
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(described) if field.repr}
        keys = {name: getattr(value, "cache_key", value) for name, value in values.items()}
        return hashlib.sha256(repr(keys).encode()).hexdigest()[:32]
