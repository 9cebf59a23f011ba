"""What Flax Linen needs: its modules are frozen, and check the shapes of their parameters."""

import sys
from typing import Any

_MAX_FRAMES = 10  # Between `Scope.param` and the constructor of a parameter that it unboxes.


def is_module(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.linen"), "Module", ()))


def subclass(kind: type, **attributes: Any) -> type:
    """Returns a subclass of a module's class, of the same name, that has these attributes."""
    result = type(kind.__name__, (kind,), {"__module__": kind.__module__})
    for name, value in attributes.items():  # Linen would wrap a method of the class's body.
        setattr(result, name, value)
    return result


def with_type(module: Any, kind: Any) -> Any:
    """Returns a copy of a module, in another class that has the same fields."""
    copy = object.__new__(kind)
    vars(copy).update(vars(module))
    return copy


def is_checking_parameter() -> bool:
    """Whether a module is about to compare the caller with an array of a stock initializer."""
    if (scope := sys.modules.get("flax.core.scope")) is None:
        return False
    frame, code = sys._getframe(), getattr(getattr(scope, "Scope", None), "param", None)
    for _ in range(_MAX_FRAMES):
        if code is None or frame.f_back is None:
            break
        if (frame := frame.f_back).f_code is code.__code__:
            initializer = getattr(frame.f_locals.get("init_fn"), "__module__", "")
            return initializer.startswith(("jax.", "flax."))
    return False
