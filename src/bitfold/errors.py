"""The errors with which bitfold refuses a call. A message names the cause and a way out."""


class BitfoldError(Exception):
    """A refusal, as opposed to a bug. The command line prints its message alone."""


class InputError(BitfoldError, ValueError):
    """A value, a file or a model that bitfold cannot use."""


class UsageError(BitfoldError, TypeError):
    """An argument of the wrong kind."""


class MissingPackageError(BitfoldError, ModuleNotFoundError):
    """An optional package that the call needs is not installed."""
