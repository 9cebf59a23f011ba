"""Records the promises of the installed release. See README.md."""

import importlib
import json
import re
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import bitfold
from bitfold import models, qat

from ..models.checkpoints import write_checkpoint
from . import samples, surface

FILES = surface.FILES
SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}


def write_models():
    x = samples.X
    for name in ("k_quants", "trellises"):
        model = bitfold.quantize(samples.TREES[name](), lambda format, _: format, x)
        bitfold.save(FILES / f"{name}.safetensors", model)
        yield from ((f"{name} gives {key}", y) for key, y in model(x).items())
        yield from ((f"{name} holds {key}", w) for key, w in samples.decoded(model).items())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FILES / "orbax", model)
    (FILES / "orbax" / "commit_success.txt").write_text("")  # It names the folder.

    adapted = samples.keras_model()
    adapted.layers[0].adapt(np.concatenate([x, 1 - x]) * 5 + 3)
    adapted(x, training=True)
    for name, module in {"keras": adapted, "nnx": samples.nnx_model(seed=1)}.items():
        bitfold.save(FILES / f"{name}.safetensors", model := bitfold.quantize(module, "int4", x))
        yield name, model(x)


def write_language_models(scratch):
    experts = write_checkpoint(scratch, "mixtral", num_local_experts=4, **SMALL, **HEADS)
    for name, source in {"default": FILES / "original", "experts": experts}.items():
        models.save(FILES / name, lm := models.quantize(source, calibration=FILES / "text"))
        yield f"{name} ids", (ids := lm.tokenizer.encode(samples.PROMPT))
        yield f"{name} logits", lm([ids])

    lm, normal = models.load(FILES / "default"), np.random.default_rng(0).normal
    factors = qat.lora_factors(jax.random.key(0), lm, rank=2)
    factors = {name: np.float32(normal(0, 0.2, each.shape)) for name, each in factors.items()}
    np.savez(FILES / "lora.npz", **factors)
    yield "lora logits", qat.with_lora(lm, factors)(np.array([ids]))


def shown_surface(manual, scratch):
    """Describes what the API reference lists, and the commands as the pages show them."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
    words = set(re.findall(r"\w+", code))
    mentioned = set(re.findall(r"[.`](\w+)", code))
    names = {"bitfold.cli.main": surface.describe(surface.resolve("bitfold.cli.main"))}
    for package in re.findall(r"^::: (\S+)", manual, re.M):
        for name in importlib.import_module(package).__all__:
            value = surface.resolve(f"{package}.{name}")
            own = *getattr(value, "__dict__", ()), *getattr(value, "__annotations__", ())
            listed = {"__call__", *own, *mentioned}  # The reference leaves out inherited members.
            # The rest of the classes are results, which users do not construct.
            is_made = package.endswith(("layers", "nn", "qat", "vq")) or name == "Format"
            if not isinstance(value, type) or is_made or re.search(rf"\b{name}\(", code):
                listed.add("")
            members = surface.describe(value).items()
            names[f"{package}.{name}"] = {key: each for key, each in members if key in listed}
    commands = re.findall(r"^  (\w+)  ", surface.printed("--help"), re.M)
    keys = {name: surface.json_keys(name, scratch) for name in surface.JSON_COMMANDS}
    return {
        "names": names,
        "flags": {name: surface.flags(name) for name in commands},
        "keys": {name: sorted(found & words) for name, found in keys.items()},
    }


def record(checkout, commit, scratch):
    outputs = dict(write_models()) | dict(write_language_models(scratch / "experts"))
    np.savez_compressed(FILES / f"outputs-{commit}.npz", **outputs)
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    shown = shown_surface("\n".join(page.read_text("utf-8") for page in pages), scratch)
    text = re.sub(r"\n {4,}|\n {3}(?=[]}])", " ", json.dumps(shown, indent=1))
    (FILES.parent / "surface.json").write_text(text + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]), sys.argv[2], Path(scratch))
