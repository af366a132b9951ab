"""Every public function and class, by the name that users import it under."""

import importlib

MODULES = ["pairkit", "pairkit.gpytorch", "pairkit.distributed", "pairkit.dowhy", "pairkit.sklearn"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
}
