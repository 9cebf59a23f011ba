"""Converts between LoRA factors and the two files of a PEFT adapter, as PEFT 0.22 has them."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.models.base import Model
from bitfold.models.checkpoint.exchange.peft_names import own_names, torch_name
from bitfold.models.families.experts import DOWN, GATE_UP
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.metadata.files import ADAPTER_CONFIG
from bitfold.models.metadata.settings import Settings

Pair = tuple[np.ndarray, np.ndarray]  # `a` and `b`, as `qat.with_lora` takes them.

_ROOT = "base_model.model."
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(embedding_)?([AB])(?:\.weight)?")
# In the order that PEFT wraps them.
_STACKS = [name.rpartition(".")[2] for name in (GATE_UP, DOWN)]
# These concern training, bookkeeping, or which tensors the file has.
_HARMLESS = """
    astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode layers_pattern layers_to_transform
    loftq_config lora_dropout lora_ga_config megatron_core modules_to_save modules_to_tie
    peft_version qalora_group_size revision runtime_config target_modules target_modules_to_tie
    task_type
"""
# The other initializations, such as PiSSA, change the base model's weights too.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"


class Adapter(NamedTuple):
    """By the model's tensor names. Replacements are laid out as PyTorch has them."""

    factors: dict[str, Pair]  # Scaled.
    replacements: dict[str, np.ndarray]  # From `modules_to_save`, or trained biases.


class AdapterConfig:
    """The settings of adapter_config.json that decide what its tensors mean."""

    def __init__(self, settings: Settings) -> None:
        settings.require("peft_type", "LORA")
        start = settings.get("init_lora_weights", (bool, str), True)
        if start not in _PLAIN_INITIALIZATIONS:
            raise InputError(
                f"{ADAPTER_CONFIG} has init_lora_weights = {start!r:.40}, which changes the base "
                "model. Save it as plain LoRA with PEFT's path_initial_model_for_weight_conversion."
            )
        self._rank, self._alpha = settings.size("r", 8), settings.number("lora_alpha", 8)
        self._ranks, self._alphas = (
            settings.section(f"{x}_pattern", {}) for x in ("rank", "alpha")
        )
        self._is_stabilized = settings.get("use_rslora", bool, False)
        self._parameters = list(map(str, settings.get("target_parameters", list, [])))
        # Each variant of LoRA has a key, such as use_dora, and PEFT writes them all.
        settings.ignore(" ".join(key for key, value in settings.values.items() if value is False))
        settings.refuse_unknown(_HARMLESS)

    def is_parameter(self, name: str) -> bool:
        """Whether `target_parameters` has this tensor."""
        return any(f".{name}".endswith(f".{target}") for target in self._parameters)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        key = name if self.is_parameter(name) else name.removesuffix(".weight")
        rank = self._ranks.size(found) if (found := _match(self._ranks, key)) else self._rank
        alpha = self._alphas.number(found) if (found := _match(self._alphas, key)) else self._alpha
        return rank, alpha / (math.sqrt(rank) if self._is_stabilized else rank)


def _match(patterns: Settings, key: str) -> str | None:
    try:
        return next((each for each in patterns.values if re.match(rf"(.*\.)?({each})$", key)), None)
    except re.error as error:
        raise InputError(f"{ADAPTER_CONFIG} has a pattern that is not valid ({error}).") from None


def from_peft(model: Model, config: AdapterConfig, tensors: Mapping[str, np.ndarray]) -> Adapter:
    """Gives each tensor of an adapter its place in the model, or refuses it."""
    parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, tensor in tensors.items():
        name, role = _parse(key.removeprefix(_ROOT), config)
        parts[name][role] = tensor
    names, adapter = own_names(model, list(parts)), Adapter({}, {})
    if unknown := [name for name in parts if name not in names]:
        raise InputError(
            f"The adapter has tensors for {unknown[0]}, which this {model.config.family} model "
            "lacks. Use the base model that it was trained on, or merge it with PEFT."
        )
    if idle := [name for name in parts if names[name] is None]:
        warn(f"The adapter also changes modules that bitfold does not run, such as {idle[0]}.")
    for theirs, ours in names.items():
        if ours is None:
            continue
        own = parts[theirs]
        if "base" in own:  # PEFT loads it into the model's own tensor, which two names may share.
            adapter.replacements.update(dict.fromkeys(_uses(model, ours), own.pop("base")))
        if "copy" in own:
            adapter.replacements[ours] = own.pop("copy")
        if own:
            adapter.factors[ours] = _read_pair(theirs, own, *config.rank_and_scale(theirs))
    return adapter


def _parse(key: str, config: AdapterConfig) -> tuple[str, str]:
    """Returns the name of the tensor that a key is about, and the key's role."""
    if not (match := _FACTOR.fullmatch(key)):
        return key.replace(".base_layer.", "."), "base" if ".base_layer." in key else "copy"
    module, wrappers, embedding, factor = match.groups("")
    stacks = [name for name in _STACKS if config.is_parameter(f"{module}.{name}")]
    if module.endswith(".experts") and (depth := wrappers.count(".")) < len(stacks):
        return f"{module}.{stacks[-1 - depth]}", factor
    return f"{module}{wrappers}.weight", embedding + factor


def _read_pair(name: str, parts: Mapping[str, np.ndarray], rank: int, scale: float) -> Pair:
    if parts.keys() not in ({"A", "B"}, {"embedding_A", "embedding_B"}):
        raise InputError(f"The adapter does not have two factors for {name}. Restore the file.")
    down, up = (parts[role] for role in sorted(parts))
    is_stack = not name.endswith(".weight")
    ranks = {x.shape[axis] if x.ndim > 1 else 0 for x, axis in ((down, 0), (up, 1))}
    if len(ranks) > 1 or 0 in ranks or (len(down) % rank if is_stack else len(down) != rank):
        raise InputError(
            f"{name} has factors {down.shape} and {up.shape}, and {ADAPTER_CONFIG} gives it the "
            f"rank {rank}. Check that the two files belong together."
        )
    if "embedding_A" in parts:
        return up, scale * down
    if is_stack:  # `down` is [experts * rank, inputs], and `up` is [outputs, rank * experts].
        return down.reshape(-1, rank, down.shape[-1]).mT, scale * up.reshape(len(up), rank, -1).T
    inputs_last = np.moveaxis(down, 1, -1)  # A convolution's are [rank, inputs, height, width].
    return inputs_last.reshape(rank, -1).T, scale * up.reshape(len(up), -1).T


def to_peft(
    model: Model, factors: Mapping[str, Pair], scale: float
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the values of adapter_config.json, and the tensors."""
    config = model.config
    tensors: dict[str, np.ndarray] = {}
    ranks: dict[str, int] = {}  # By target.
    parameters = []
    for name, (a, b) in factors.items():
        for use in _uses(model, name):
            theirs, rank = torch_name(model, use), a.shape[-1]
            module, _, leaf = theirs.rpartition(".")
            keys = "lora_A.weight", "lora_B.weight"
            if use in _tables(model):
                keys, pair = ("lora_embedding_A", "lora_embedding_B"), (b, a)
            elif leaf in _STACKS:
                is_wrapped = name.endswith(GATE_UP) and name.replace(GATE_UP, DOWN) in factors
                module += ".base_layer" * is_wrapped
                pair = a.mT.reshape(-1, a.shape[1]), b.T.reshape(b.shape[2], -1)
            elif leaf != "weight":
                raise InputError(f"PEFT has no LoRA for {name}. Leave it out with `where`.")
            elif taps := model.params[name].shape[:-2]:
                pair = np.moveaxis(a.T.reshape(rank, *taps, -1), -1, 1), b.T[:, :, None, None]
            else:
                pair = a.T, b.T
            tensors |= {f"{_ROOT}{module}.{key}": x for key, x in zip(keys, pair, strict=True)}
            is_parameter = leaf in _STACKS or name in config.float_matrices
            parameters += [theirs] * is_parameter
            ranks[theirs if is_parameter else module] = rank
    ((usual, _),) = collections.Counter(ranks.values()).most_common(1)
    others = {target: rank for target, rank in ranks.items() if rank != usual}
    values = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if isinstance(config, DecoderFamily) else None,
        "r": usual,
        "lora_alpha": scale * usual,
        "rank_pattern": others,
        "alpha_pattern": {target: scale * rank for target, rank in others.items()},
        "target_modules": [target for target in ranks if target not in parameters],
        "target_parameters": parameters or None,
        "fan_in_fan_out": not all(map(config.is_transposed, factors)),
    }
    return values, tensors


def _uses(model: Model, name: str) -> list[str]:
    """A tied table is two modules in transformers."""
    config = model.config
    if (
        isinstance(config, DecoderFamily)
        and config.tied
        and name in (config.head, config.head_name)
    ):
        return [config.prefix + config.embedding_name, config.head_name]
    return [name]


def _tables(model: Model) -> set[str]:
    """A checkpoint may hold a tied table under the head's name."""
    return {_uses(model, name)[0] for name in model.config.embeddings}
