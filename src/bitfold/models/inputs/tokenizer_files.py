"""Builds the tokenizer that transformers 5 builds from a folder's files.

A tokenizer.json is not the whole story. The other files add tokens, and for some classes
transformers replaces its steps with ones made from tokenizer_config.json.
"""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from bitfold.errors import InputError
from bitfold.models.families.protocol import Family
from bitfold.models.families.registry import find_family, model_types
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space.
# The pattern by which Mistral's Tekken splits text, at changes of case among other places.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_BERT_TOKENS = {name: f"[{name.upper()}]" for name in ("unk", "sep", "cls", "pad", "mask")}
_USUAL_TOKENS = {
    "Bert": _BERT_TOKENS,
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
}
# The other classes that apply add_prefix_space, and its default in each.
_ADDS_SPACE = dict.fromkeys(("GPT2", "Roberta", "Qwen2", "Qwen3_5"), False) | {"XLMRoberta": True}
_FLAGS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
# Keys of tokenizer_config.json that change no ids, or that another part of bitfold reads.
# transformers 5 drops add_bos_token and add_eos_token where there is a tokenizer.json.
_HARMLESS = """
    *_token *_special_tokens *_file backend chat_template clean_up_tokenization_spaces
    do_basic_tokenize do_lower_case errors extra_ids fast from_slow is_local legacy local_files_only
    max_len max_length model_input_names model_max_length name_or_path never_split
    pad_to_multiple_of pad_token_type_id padding_side processor_class response_*
    return_attention_mask sp_model_kwargs stride strip_accents tokenize_chinese_chars trim_offsets
    truncation_side truncation_strategy use_default_system_prompt use_fast vocab_size
"""


def build(side_files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    settings = Settings.parse(side_files, files.TOKENIZER_CONFIG)
    kind = _kind(side_files, settings)
    named = _named(side_files, settings, kind)
    backend = _read(side_files) if files.TOKENIZER in side_files else None
    added = {} if backend is None else backend.get_added_tokens_decoder()
    if backend is None or (
        kind == "Bert" and isinstance(backend.model, tokenizers.models.WordPiece)
    ):
        pieces = backend.get_vocab(False) if backend else _read_word_pieces(side_files, kind)
        backend = _word_pieces(pieces, settings, named)
    elif kind == "Llama" and getattr(backend.model, "byte_fallback", False):
        _mark_spaces(backend, settings)
    elif kind == "T5" and isinstance(backend.model, tokenizers.models.Unigram):
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif kind in _ADDS_SPACE:
        _set_prefix_space(backend, kind, settings.get("add_prefix_space", bool, _ADDS_SPACE[kind]))
    if settings.get("fix_mistral_regex", bool, False) and _is_old_tekken(backend, side_files):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(TEKKEN), "isolated")

    _add_tokens(backend, _declared(side_files, settings, added), named)
    if settings.get("split_special_tokens", bool, False):
        raise InputError(f"{settings.file} has split_special_tokens, which is not supported.")
    is_spaced = getattr(backend.model, "byte_fallback", False)  # Such a tokenizer adds the space.
    settings.warn_of_unknown(_HARMLESS + " add_prefix_space" * is_spaced, add_prefix_space=False)
    return backend


def named_tokens(side_files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the spellings of `bos_token`, `eos_token` and the like."""
    settings = Settings.parse(side_files, files.TOKENIZER_CONFIG)
    named = _named(side_files, settings, _kind(side_files, settings))
    spellings = {name: _spelling(token) for name, token in named.items() if name.endswith("_token")}
    return {name: spelling for name, spelling in spellings.items() if spelling}


def requires_start_token(side_files: Mapping[str, bytes]) -> bool:
    return (family := _family(side_files)) is not None and family.requires_start_token


def _family(side_files: Mapping[str, bytes]) -> type[Family] | None:
    model_type = Settings.parse(side_files, files.CONFIG).get("model_type", str, "")
    known = (name for name in (model_type, f"{model_type}_text") if name in model_types())
    return next(map(find_family, known), None)


def _kind(side_files: Mapping[str, bytes], settings: Settings) -> str:
    """Names the class that transformers would use, without "Tokenizer"."""
    config = Settings.parse(side_files, files.CONFIG)
    name = settings.get("tokenizer_class", str, config.get("tokenizer_class", str, ""))
    if family := _family(side_files):
        name = family.tokenizer_class(name)
    kind = re.sub(r"^Distil|^Code|Tokenizer(Fast)?$", "", name)
    is_mistaken = kind == "Llama" and b'"ByteLevel"' in side_files.get(files.TOKENIZER, b"")
    # With no class, a tokenizer.json is taken as it is.
    return "" if is_mistaken else kind


def _named(side_files: Mapping[str, bytes], settings: Settings, kind: str) -> dict[str, Any]:
    """Returns the entries that name special tokens, each from the file that has the last word."""
    usual = _USUAL_TOKENS.get(kind, {})
    named = {f"{name}_token": token for name, token in usual.items()} | settings.values
    if "added_tokens_decoder" not in settings.values:  # An older folder.
        named |= Settings.parse(side_files, files.SPECIAL_TOKENS).values
    if isinstance(extra := named.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if re.search("_tokens?$", name)}


def _spelling(token: Any) -> str:
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else ""


def _read(side_files: Mapping[str, bytes]) -> tokenizers.Tokenizer:
    text = files.decode(side_files, files.TOKENIZER)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{files.TOKENIZER} cannot be read ({error}). Restore the file.") from None
    # Settings left over from training would cut or pad the text without a word.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_word_pieces(side_files: Mapping[str, bytes], kind: str) -> dict[str, int]:
    if files.WORD_PIECES not in side_files or kind not in ("Bert", ""):
        raise FileNotFoundError(
            f"The model has no {files.TOKENIZER}. Write one into the float model's folder with "
            "transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    pieces = re.split(r"\r?\n", files.decode(side_files, files.WORD_PIECES).rstrip("\r\n"))
    return {piece: id for id, piece in enumerate(pieces)}


def _word_pieces(
    pieces: dict[str, int], settings: Settings, named: Mapping[str, Any]
) -> tokenizers.Tokenizer:
    special = {
        f"{name}_token": _spelling(named.get(f"{name}_token")) or usual
        for name, usual in _BERT_TOKENS.items()
    }
    if missing := {special[f"{name}_token"] for name in ("unk", "sep", "cls")}.difference(pieces):
        raise InputError(f"The tokenizer's vocabulary has no {min(missing)}. Restore the file.")
    lowercase = settings.get("do_lower_case", bool, True)
    built = tokenizers.BertWordPieceTokenizer(
        pieces,
        lowercase=lowercase,
        strip_accents=settings.get("strip_accents", bool, lowercase),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
        **special,
    )
    return tokenizers.Tokenizer.from_str(built.to_str())


def _mark_spaces(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Sets the steps of `LlamaTokenizer`. With `legacy`, a space follows each special token."""
    has_prefix = settings.get("add_prefix_space", bool, True)
    scheme = "always" if settings.get("legacy", bool, False) else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, scheme if has_prefix else "never", False
    )
    backend.decoder = piece_decoder(has_prefix)


def _set_prefix_space(backend: tokenizers.Tokenizer, kind: str, has_prefix: bool) -> None:
    is_sequence = isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)
    for step in backend.pre_tokenizer if is_sequence else [backend.pre_tokenizer]:
        if kind == "XLMRoberta" and isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "always" if has_prefix else "never"
        elif kind != "XLMRoberta" and isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = has_prefix


def _is_old_tekken(backend: tokenizers.Tokenizer, side_files: Mapping[str, bytes]) -> bool:
    """Whether `fix_mistral_regex` applies. For any other folder, transformers ignores it."""
    config = Settings.parse(side_files, files.CONFIG)
    return (
        config.get("model_type", str, "") in ("mistral", "ministral")
        and config.get("transformers_version", str, "4").startswith("4")
        and backend.get_vocab_size() > 100_000
        and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)
    )


def piece_decoder(has_prefix: bool) -> decoders.Decoder:
    """Turns SentencePiece's pieces into text, without the space that was put before it."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", int(has_prefix))])


def _declared(
    side_files: Mapping[str, bytes], settings: Settings, own: Mapping[int, AddedToken]
) -> dict[int, AddedToken]:
    """Returns the added tokens by id. A fine-tune may have its only copy outside tokenizer.json."""
    entries = settings.get("added_tokens_decoder", dict, {})
    older = {} if entries else Settings.parse(side_files, files.ADDED_TOKENS).values
    try:
        return {
            **{int(id): AddedToken(token) for token, id in older.items()},
            **own,
            **{
                int(id): AddedToken(**{flag: x for flag, x in entry.items() if flag in _FLAGS})
                for id, entry in entries.items()
            },
        }
    except (AttributeError, TypeError, ValueError):
        damaged = f"added_tokens_decoder in {settings.file}" if entries else files.ADDED_TOKENS
        raise InputError(f"The model has a damaged {damaged}. Restore the file.") from None


def _add_tokens(
    backend: tokenizers.Tokenizer, declared: Mapping[int, AddedToken], named: Mapping[str, Any]
) -> None:
    tokens = {declared[id].content: declared[id] for id in sorted(declared)}
    for entry in named.values():
        for token in filter(_spelling, entry if isinstance(entry, list) else [entry]):
            given = token.items() if isinstance(token, dict) else ()
            flags = {flag: x for flag, x in given if flag in _FLAGS and isinstance(x, bool)}
            new = AddedToken(_spelling(token), **flags | {"special": True})
            tokens.setdefault(new.content, new).special = True
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    backend.add_tokens([token for token in tokens.values() if repr(token) not in present])
