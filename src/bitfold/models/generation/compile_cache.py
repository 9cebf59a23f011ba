from bitfold.models.generation.programs import program as CachedJit  # noqa: F401
