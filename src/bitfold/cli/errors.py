"""Says in one line why a command failed, and whose fault that was."""

import errno

import typer

from bitfold.errors import BitfoldError

_OUT_OF_MEMORY = "Out of memory. Use a smaller or quantized model, or fewer tokens."


def explain(error: Exception) -> str:
    if isinstance(error, typer.TyperException):
        message = getattr(error, "format_message", error.__str__)().rstrip(".")
        hint = ' Put -- before a text that starts with "-".' * message.startswith("No such option")
        return f"{message}.{hint} See --help."
    if _is_out_of_memory(error):
        return _OUT_OF_MEMORY
    if isinstance(error, OSError):
        cause = str(error.strerror).rstrip(".")
        return f"{error.filename}: {cause}." if error.filename else str(error)
    if isinstance(error, BitfoldError):
        return str(error)
    if not _has_devices():
        return "JAX cannot start on the devices that it was asked for. Check JAX_PLATFORMS."
    summary = str(error).strip().partition("\n")[0][:300]
    return (
        f"This is a bug in bitfold, not a mistake of yours ({type(error).__name__}: {summary}). "
        "Please report it, with the traceback that BITFOLD_TRACEBACK=1 shows."
    )


def _has_devices() -> bool:
    import jax

    try:
        return bool(jax.devices())
    except (AssertionError, RuntimeError):
        return False


def _is_out_of_memory(error: Exception) -> bool:
    import jax

    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        return any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
