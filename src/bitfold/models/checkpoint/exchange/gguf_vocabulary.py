"""Translates between a tokenizer.json and GGUF's description of one, so that both split alike."""

import json
import re
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from bitfold.errors import InputError
from bitfold.models.inputs.tokenizer import Tokenizer, describe
from bitfold.models.inputs.tokenizer_files import LOWER, SPACE, TEKKEN, UPPER, piece_decoder
from bitfold.models.metadata.files import GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from bitfold.models.metadata.settings import Settings

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MARKED_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT_4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{_ENDING}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names for the ways to split text before byte-level BPE, and the steps they take.
_SPLITS = {
    "gpt-2": ("words",),
    "smollm": ("digits", "words"),
    "llama-bpe": (_WORDS % r"\p{N}{1,3}", "bytes"),
    "smaug-bpe": (_WORDS % r"\p{N}{1,3}", "bytes"),
    "qwen2": (_WORDS % r"\p{N}", "bytes"),
    "qwen35": (_MARKED_WORDS, "bytes"),
    "tekken": (TEKKEN, "bytes"),
    "gpt-4o": (_GPT_4O, "bytes"),
}
# Other names for the same splits, from llama.cpp's llama-vocab.cpp.
_ALIASES = {
    "gpt-2": "a.x-4.0 exaone4 gigachat granite-docling jais mellum mpt olmo phi-2 trillion",
    "smollm": "codeshell command-r exaone mellum2 minerva-7b refact starcoder",
    "llama-bpe": "falcon-h1 falcon3 lfm2 llama-v3 llama3 midm-2.0",
    "smaug-bpe": "dbrx",
    "qwen2": "deepseek-r1-qwen domyn-edge f2llmv2 hunyuan kormo megrez solar-open stablelm2",
    "tekken": "pixtral",
    "gpt-4o": "kanana2 llama4 talkie",
}
_RULES = {name: rule for rule in _SPLITS for name in (rule, *_ALIASES.get(rule, "").split())}
# With these, a word in the vocabulary skips the merges, and texts get a start token by default.
_WHOLE_WORD_RULES = "llama-bpe", "tekken"
_ID_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp stops at these spellings, and makes them control tokens, whatever type the file gives.
_STOPS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|endoftext|> <|end_of_text|>
    <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> </s> <eos> <turn|>
    <|tool_response> <EOT> _<EOT> [EOT] [EOS] [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
"""
# It also stops at the token that each of these keys names, or else at one with such a spelling.
_STOP_KEYS = {
    "eos": "",
    "eot": "",
    "eom": "",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
# Gemma 4's special tokens that llama.cpp must print, for its parser of thoughts and tool calls.
# They are read back as special, so that a message cannot spell them.
_PRINTED = """
    <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>
"""
# The ids of these texts depend on settings that GGUF may lack.
_PROBES = "a", " a", "a  a\n\n 1234", "e\u0301", "ÉCOLE ÉTAT ÜBER ÁREA"
# In a model with such a name, llama.cpp drops the spaces after all special tokens but these.
_STRIPPING_NAMES, _NEVER_STRIPPING = ("phi-3", "phi3"), {"<unk>", "<s>", "<|endoftext|>"}
_MAX_PIECE_LENGTH = 256
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """Adds `size` tokens, one for each row of the embedding table, and the tokenizer's rules."""
    spec = describe(tokenizer)
    model = spec["model"]
    if "merges" not in model:
        raise InputError(f"{TOKENIZER} is not BPE, the only kind that the GGUF export holds.")
    composes = _composes(spec["normalizer"], model["byte_fallback"])
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]

    entries = {id: (token, TokenType.NORMAL) for token, id in model["vocab"].items()}
    added = [token for token in spec.get("added_tokens", []) if token["id"] < size]
    for token in added:
        is_control = token["special"] and token["content"] not in _PRINTED.split()
        kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        # llama.cpp looks for user-defined tokens in the raw text, and prints them as they are.
        is_marked = model["byte_fallback"] and not is_control
        entries[token["id"]] = token["content"].replace(SPACE, " " if is_marked else SPACE), kind
    keeping = {token["content"] for token in added if not token["rstrip"]}
    if keeping == _NEVER_STRIPPING and "</s>" in (token["content"] for token in added):
        writer.add_name(_STRIPPING_NAMES[0])
    rows = [entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    tokens, kinds = [token for token, _ in rows], [kind for _, kind in rows]

    if model.get("byte_fallback"):
        # SentencePiece merges the pair whose result scores best: that is, has the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        first = tokenizer.encode("a", special=False)[0]
        writer.add_add_space_prefix(tokens[first].startswith(SPACE))
        kinds = [TokenType.BYTE if re.fullmatch("<0x..>", token) else kind for token, kind in rows]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_rule(spec["pre_tokenizer"] or {}, model["ignore_merges"]))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        if composes:
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    named = {}
    for name in _ID_KEYS:
        if ids := [id for id in tokenizer.named_ids(f"{name}_token") if id < size]:
            named[name] = ids[0]
            getattr(writer, f"add_{name}_token_id")(ids[0])
    # Two more keys hold stop tokens. Those that llama.cpp knows by their spelling need none.
    stops = [id for id in tokenizer.named_ids("eos_token") if id < size][1:]
    stops.sort(key=lambda id: tokens[id] in _STOPS.split())
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(id)
    marked = tokenizer.encode("a")
    writer.add_add_bos_token(marked[:1] == [named.get("bos")])
    writer.add_add_eos_token(marked[-1:] == [named.get("eos")])
    generation = Settings.parse(tokenizer.files, GENERATION_CONFIG)
    writer.add_array(_SUPPRESSED, generation.get("suppress_tokens", list, []))  # Skipped if empty.
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def vocabulary_changes(tokenizer: Tokenizer, size: int) -> Iterator[str]:
    """Writes the vocabulary and reads it back. Yields each way in which the result differs."""
    add_vocabulary(writer := gguf.GGUFWriter(None, "unused"), tokenizer, size)
    header = {key: entry.value for key, entry in writer.kv_data[0].items()}
    for key in header.keys() & {"tokenizer.ggml.token_type", "tokenizer.ggml.scores", _SUPPRESSED}:
        header[key] = np.array(header[key])
    files, ids = read_vocabulary(Settings(header))
    kept = ids["eos_token_id"] or ()
    if lost := [id for id in tokenizer.named_ids("eos_token") if id < size and id not in kept]:
        yield f"GGUF holds three stop tokens, and not also {lost}"

    exported, spec = Tokenizer(files), describe(tokenizer)
    spellings = header["tokenizer.ggml.tokens"]
    added = [spellings[token["id"]] for token in spec["added_tokens"] if token["id"] < size]
    texts = [*(form % token for token in added for form in ("a%sa", "a %s a")), *_PROBES]
    if spec["model"]["ignore_merges"] != (header["tokenizer.ggml.pre"] in _WHOLE_WORD_RULES):
        texts += (tokenizer.decode([id]) for id in range(size))  # Merges may not reach them all.
    if text := next((t for t in texts if exported.encode(t) != tokenizer.encode(t)), None):
        yield f"llama.cpp's tokenizer gives other ids for texts such as {text!r}"


def read_vocabulary(header: Settings) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Undoes `add_vocabulary`. Returns the tokenizer's files, and the ids for config.json."""
    tokens = header.get("tokenizer.ggml.tokens", list)
    kinds = _per_token(header, "token_type", len(tokens))
    # Unused tokens at the end only pad the table.
    used = max((id + 1 for id, kind in enumerate(kinds) if kind != TokenType.UNUSED), default=0)
    vocabulary = {token: id for id, token in enumerate(tokens[:used])}
    model = header.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4"))
    is_piecewise, usual_ids = model != "gpt2", {"unknown": 0, "bos": 1, "eos": 2}
    header.require("tokenizer.ggml.metaspace.prepend_scheme", "never")

    def id_of(key: str) -> int | None:
        usual = usual_ids.get(key, -1) if model == "llama" else -1
        id = header.get(f"tokenizer.ggml.{key}_token_id", int, usual)
        return id if 0 <= id < len(tokens) else None

    spelt = _spelt_stops(vocabulary, [key for key in _STOP_KEYS if id_of(key) is None])
    for stop in spelt:
        kinds[stop] = TokenType.CONTROL
    ids = {name: id for name, key in _ID_KEYS.items() if (id := id_of(key)) is not None}
    named = {f"{name}_token": tokens[id] for name, id in ids.items()}
    if is_piecewise:
        backend = _sentencepiece(header, vocabulary, kinds, named.get("unk_token"))
    else:
        backend = _byte_level(header, vocabulary)
    strips = any(name in header.get("general.name", str, "").lower() for name in _STRIPPING_NAMES)
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED or token in _PRINTED.split(),
                normalized=False,
                rstrip=strips and token not in _NEVER_STRIPPING,
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    usually = is_piecewise or _RULES[header.values["tokenizer.ggml.pre"]] in _WHOLE_WORD_RULES
    adds = {
        "bos": header.get("tokenizer.ggml.add_bos_token", bool, usually) or model == "gemma4",
        "eos": header.get("tokenizer.ggml.add_eos_token", bool, False),
    }
    marks = [name for name in adds if adds[name] and name in ids]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [part for part in ("bos", "$A", "eos") if part in ("$A", *marks)],
        special_tokens=[{"id": n, "ids": [ids[n]], "tokens": [tokens[ids[n]]]} for n in marks],
    )

    settings = named | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if template := header.get("tokenizer.chat_template", str, ""):
        settings["chat_template"] = template
    files = {TOKENIZER: backend.to_str(), TOKENIZER_CONFIG: json.dumps(settings, indent=2)}
    if header.has(_SUPPRESSED):
        suppressed = header.get(_SUPPRESSED, np.ndarray).tolist()
        files[GENERATION_CONFIG] = json.dumps({"suppress_tokens": suppressed})
    stops = [id for id in dict.fromkeys([*map(id_of, _STOP_KEYS), *spelt]) if id is not None]
    special = {"bos_token_id": ids.get("bos"), "eos_token_id": stops or None}
    return {name: text.encode() for name, text in files.items()}, special


def _spelt_stops(vocabulary: dict[str, int], absent_keys: list[str]) -> list[int]:
    """Returns the stop tokens that llama.cpp finds by their spelling, as in llama-vocab.cpp."""
    spellings = " ".join([_STOPS, *(_STOP_KEYS[key] for key in absent_keys)]).split()
    found = {token: vocabulary[token] for token in spellings if token in vocabulary}
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # In gpt-oss, it ends only one message of an answer.
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # In Gemma 4, it is an HTML tag.
    return list(found.values())


def _per_token(header: Settings, name: str, count: int) -> list[Any]:
    values = header.get(f"tokenizer.ggml.{name}", np.ndarray)
    if len(values) != count:
        raise InputError(f"It has {count} tokens, but {len(values)} of their {name}.")
    return values.tolist()


def _byte_level(header: Settings, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    if "tokenizer.ggml.pre" not in header.values:
        raise InputError("It is too old to say how its text is split. Convert the model again.")
    rule = _RULES[header.choice("tokenizer.ggml.pre", _RULES)]
    merges = _listed_merges(header, vocabulary)
    known = {
        "words": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "bytes": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        "digits": pre_tokenizers.Digits(individual_digits=True),
    }
    steps = [
        known.get(step) or pre_tokenizers.Split(tokenizers.Regex(_in_llama_cpp(step)), "isolated")
        for step in _SPLITS[rule]
    ]
    bpe = tokenizers.models.BPE(vocabulary, merges, ignore_merges=rule in _WHOLE_WORD_RULES)
    backend = tokenizers.Tokenizer(bpe)
    if header.get("tokenizer.ggml.normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _in_llama_cpp(pattern: str) -> str:
    """llama.cpp tells upper from lower case only in ASCII."""
    return pattern.replace(UPPER, r"[\p{L}\p{M}&&[^a-z]]").replace(LOWER, r"[\p{L}\p{M}&&[^A-Z]]")


def _sentencepiece(
    header: Settings, vocabulary: dict[str, int], kinds: list[int], unknown: str | None
) -> tokenizers.Tokenizer:
    if header.values["tokenizer.ggml.model"] == "gemma4":
        merges, has_prefix = _listed_merges(header, vocabulary), False
    else:
        merges = _merges_by_score(header, vocabulary, kinds)
        has_prefix = header.get("tokenizer.ggml.add_space_prefix", bool, True)
    bpe = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    backend = tokenizers.Tokenizer(bpe)
    prefix = [normalizers.Prepend(SPACE)] * has_prefix
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = piece_decoder(has_prefix)
    return backend


def _listed_merges(header: Settings, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = [merge.partition(" ")[::2] for merge in header.get("tokenizer.ggml.merges", list)]
    if not all(part in vocabulary for a, b in merges for part in (a, b, a + b)):
        raise InputError("It merges tokens that it does not have. Download or write it again.")
    return merges


def _merges_by_score(
    header: Settings, vocabulary: dict[str, int], kinds: list[int]
) -> list[tuple[str, str]]:
    scores = _per_token(header, "scores", len(kinds))
    pieces = [token for token, id in vocabulary.items() if kinds[id] == TokenType.NORMAL]
    if max(map(len, pieces), default=0) > _MAX_PIECE_LENGTH:
        raise InputError(
            f"It has a token that is over the limit of {_MAX_PIECE_LENGTH} characters."
        )
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _composes(normalizer: dict[str, Any] | None, is_piecewise: bool) -> bool:
    """Whether a normalizer applies NFC. One with a step that llama.cpp lacks is refused."""
    match normalizer:
        case None | {"type": "NFC"}:
            return normalizer is not None
        case {"normalizers": steps}:
            return sum(_composes(step, is_piecewise) for step in steps) > 0
        case {"prepend": mark} | {"pattern": {"String": " "}, "content": mark} if (
            is_piecewise and mark == SPACE
        ):
            return False
        case _:
            raise InputError(
                f"{TOKENIZER} has the normalizer {normalizer['type']}, which llama.cpp would skip."
            )


def _split_rule(pre_tokenizer: dict[str, Any], ignores_merges: bool) -> str:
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
    rules = {own: rule for rule, own in _SPLITS.items()}
    rules |= {tuple(map(_in_llama_cpp, own)): rule for own, rule in rules.items()}
    if ignores_merges:  # In that alone it differs from smaug-bpe.
        rules[_SPLITS["llama-bpe"]] = "llama-bpe"
    if steps not in rules:
        raise InputError(
            f"{TOKENIZER} has a pre_tokenizer that the GGUF export cannot name. "
            f"It knows those of {', '.join(_SPLITS)} and SentencePiece."
        )
    return rules[steps]
