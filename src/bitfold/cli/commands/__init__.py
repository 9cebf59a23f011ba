"""The commands: each parses its arguments, calls the library, and prints.

They import the library inside their functions, so that help does not wait for JAX.
"""

from collections.abc import Callable

from bitfold.cli.commands import (
    compression,
    demo,
    distillation,
    embedding,
    generation,
    inspection,
    plotting,
    transcription,
)

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "quantize": compression.quantize,
    "tune": distillation.tune,
    "eval": inspection.evaluate,
    "generate": generation.generate,
    "chat": generation.chat,
    "serve": generation.serve,
    "embed": embedding.embed,
    "transcribe": transcription.transcribe,
    "bench": inspection.bench,
    "inspect": inspection.inspect,
    "audit": inspection.audit,
    "plot": plotting.plot,
    "export": compression.export,
    "info": inspection.info,
}
