"""Explains a packed parameter to a Flax Linen module, which would only report a wrong shape."""

import sys

_MAX_FRAMES = 10  # Between `Scope.param` and the constructor of a parameter that it unboxes.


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
