"""What it costs to compile the engine's step for an H100, and how many launches the step makes.

It needs no GPU, but XLA's GPU compiler and the CUDA kernels, as .ci/h100 does. Run it as
`python -m benchmarks.compiling MODEL...`, once for each value of BITFOLD_KERNELS.
"""

import argparse
import dataclasses
import functools
import importlib.util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import bitfold
from benchmarks.measure import Table
from bitfold import models
from bitfold.models.families.llama import Llama
from bitfold.models.generation import programs
from bitfold.models.generation.engine import Engine
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata.settings import Settings
from bitfold.ops.backends import cuda, native
from tests.h100.conftest import H100
from tests.h100.programs import Compiled

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("models", nargs="+", help="folders, or formats for Llama-3-8B's shapes")
    parser.add_argument("--tokens", type=int, default=1, help="in the step; 1 decodes")
    args = parser.parse_args()
    lms = {name: models.load(name) if Path(name).is_dir() else _llama(name) for name in args.models}
    device = _pretend_h100()
    columns = "Trace", "Lower", "Compile", "Launches", "Of ours", "Loops and branches"
    table = Table("The engine's step, in CPU seconds", "Model", "Layers", *columns)
    for name, lm in lms.items():
        jax.clear_caches()
        arguments = Engine(lm, 1, max(args.tokens, 512), top=0).idle_arguments(args.tokens)
        run = functools.partial(programs.step, lm.config)
        step = Compiled(run, lm.params, *arguments, device=device, donate_argnums=1)
        seconds = (f"{each:.1f}" for each in step.seconds.values())
        counts = map(len, (step.all_launches(), step.launches(), step.control_flow()))
        table.add(
            [Path(name).name if Path(name).is_dir() else name, lm.config.layers, *seconds, *counts]
        )


def _llama(format: str) -> LanguageModel:
    """Returns a model whose weights are only shapes. As in the recipes, its tables are int8."""
    names = {"embedding": "model.embed_tokens.weight", "head": Llama.head_name, "prefix": "model."}
    config = dataclasses.replace(Llama.read(Settings(LLAMA_3_8B)), **names)

    @functools.cache
    def weight(shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        own = "int8" if config.vocabulary in shape else format
        return jax.eval_shape(lambda: bitfold.pack(jnp.ones(shape), own, 0))

    return LanguageModel(config, {name: weight(s) for name, s in config.shapes().items()}, None)


def _pretend_h100() -> jax.Device:
    """Has bitfold choose as it does on a machine with a GPU."""
    jax.devices()  # It finds the plugin.
    library = native.register(
        importlib.util.find_spec("bitfold._cuda").origin, cuda.OPS, "_cuda", "CUDA"
    )
    jax.default_backend, cuda.library = lambda: "gpu", lambda: library
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology="1x1x1"
    ).devices[0]


if __name__ == "__main__":
    main()
