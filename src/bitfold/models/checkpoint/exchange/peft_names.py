"""The names that transformers gives a model's tensors in memory, which PEFT's files use."""

import re

from bitfold.models.base import Model
from bitfold.models.families.protocol import DecoderFamily

_GEMMA4 = {r"mlp\.experts\.": "experts.", r"mlp\.gate\.": "router.proj."}
# By family, where they differ from the names that bitfold has.
_RENAMED = {
    "gemma4_text": _GEMMA4,
    "gpt_oss": {r"mlp\.gate\.": "mlp.router."},
    "granitemoe": {r"mlp\.gate\.": "block_sparse_moe.router.", r"mlp\.": "block_sparse_moe."},
    "vit": {
        r"encoder\.layer\.": "layers.",
        r"attention\.attention\.([qkv])\w+": r"attention.\1_proj",
        r"attention\.output\.dense": "attention.o_proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    },
}
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")


def torch_name(model: Model, name: str) -> str:
    """Returns a tensor's name in `AutoModelForCausalLM`, a classifier, or else `AutoModel`."""
    config = model.config
    for ours, theirs in _RENAMED.get(config.family, {}).items():
        name = re.sub(ours, theirs, name)
    if not isinstance(config, DecoderFamily):
        return name if config.labels else name.removeprefix(config.prefix)
    return name if config.prefix or name == config.head_name else config.base_prefix + name


def own_names(model: Model, names: list[str]) -> dict[str, str | None]:
    """Returns the model's name for each of these tensors, or None for one that it never runs.

    A tensor that it does not know is left out. A tied head keeps a name of its own.
    """
    config = model.config
    own = [*model.params, *([config.head_name] if isinstance(config, DecoderFamily) else [])]

    def bare(name: str) -> str:
        return _TEXT_MODEL.sub("", name).removeprefix(config.base_prefix)

    # Older versions of transformers kept the checkpoint's names.
    known = {bare(theirs): name for name in own for theirs in (name, torch_name(model, name))}
    is_multimodal = any(map(_TEXT_MODEL.match, names))
    found: dict[str, str | None] = {}
    for name in names:
        is_tower = is_multimodal and not _TEXT_MODEL.match(name) and name not in own
        if is_tower or (bare(name) not in known and bare(name).startswith("pooler.")):
            found[name] = None
        elif bare(name) in known:
            found[name] = known[bare(name)]
    return found
