"""Describes a tokenizer.json in GGUF's terms, so that llama.cpp splits text as it does."""

import re
from typing import Any

import gguf
from gguf import TokenType

from bitfold.models.files import TOKENIZER, parse_json
from bitfold.models.tokenizer import Tokenizer

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names for the ways to split text before byte-level BPE, by the steps they take.
_SPLITS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
}


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """Adds `size` tokens, one for each row of the table, and the rules that go with them."""
    marks = tokenizer.encode("")  # The tokens put around every text. This also checks the file.
    spec = parse_json(tokenizer.files[TOKENIZER], TOKENIZER)
    model = spec["model"]
    if "merges" not in model:
        raise ValueError(f"{TOKENIZER} is not BPE, the only kind that the GGUF export holds.")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]

    entries = {id: (token, TokenType.NORMAL) for token, id in model["vocab"].items()}
    for added in spec.get("added_tokens", []):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    rows = [entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    tokens, kinds = [token for token, _ in rows], [kind for _, kind in rows]

    if model.get("byte_fallback"):
        # SentencePiece merges the pair whose result scores best: that is, has the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        first = tokenizer.encode("a", special=False)[0]
        writer.add_add_space_prefix(tokens[first].startswith("\N{LOWER ONE EIGHTH BLOCK}"))
        kinds = [TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in rows]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_rule(spec.get("pre_tokenizer") or {}))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    named = {}
    for name in ("bos", "eos", "unk", "pad"):
        if ids := [id for id in tokenizer.named_ids(f"{name}_token") if id < size]:
            named[name] = ids[0]
            getattr(writer, f"add_{name}_token_id")(ids[0])
    writer.add_add_bos_token(marks[:1] == [named.get("bos")])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _split_rule(pre_tokenizer: dict[str, Any]) -> str:
    def summary(step: dict[str, Any]) -> str | None:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                return "words" if step.get("use_regex", True) else "bytes"
            case {"type": "Digits", "individual_digits": True}:
                return "digits"
            case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
                return pattern
        return None

    steps: Any = tuple(map(summary, pre_tokenizer.get("pretokenizers", [pre_tokenizer])))
    if steps not in _SPLITS:
        raise ValueError(
            f"{TOKENIZER} has a pre_tokenizer that the GGUF export cannot name. "
            f"It knows those of {', '.join(_SPLITS.values())} and SentencePiece."
        )
    return _SPLITS[steps]
