"""Registers the fake and vmap rules of pairkit's operators."""

from collections.abc import Callable
from typing import Any

import torch


def register_rules(
    library: torch.library.Library, name: str, fake: Callable[..., Any], vmap: Callable[..., Any]
) -> None:
    # Torch searches all loaded modules for each new file that registers a fake, which slows `import pairkit`.
    torch.library.register_fake(f"pairkit::{name}", fake, lib=library)
    torch.library.register_vmap(f"pairkit::{name}", vmap, lib=library)
