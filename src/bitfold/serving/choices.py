"""Writes what a job makes as one of the `choices` of a response, whole or in pieces."""

import secrets
from collections.abc import Sequence
from typing import Any

from bitfold.models.generation.jobs import Job, Update
from bitfold.models.generation.logits import Logprobs
from bitfold.models.generation.replies import ReplyReader
from bitfold.models.inputs.tokenizer import TextDecoder, Tokenizer, special_spellings, token_text

Fields = dict[str, Any]


class TextChoice:
    """Of /v1/completions. With `echo`, the text and the logprobs start with the prompt's."""

    id_prefix, whole_kind, piece_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, tokenizer: Tokenizer, echo: str | None) -> None:
        self.job, self._tokenizer, self._echo, self._offset = job, tokenizer, echo, 0
        self._decoder = TextDecoder(tokenizer, job.prompt.tolist() if echo is None else ())
        if echo is not None and job.top is not None:
            job.prompt_logprobs = []

    def piece(self, update: Update) -> Fields:
        job, text = self.job, (self._echo or "") + "".join(update.pieces)
        scored: list[Logprobs | None] = [*update.logprobs]
        if self._echo is not None and job.prompt_logprobs is not None:
            scored = [None, *job.prompt_logprobs, *scored]  # Nothing predicts the first token.
        logprobs = None if job.top is None else self._logprobs(scored)
        self._echo = None
        return {"text": text, "logprobs": logprobs, "finish_reason": _finish_reason(job, update)}

    whole = piece

    def _logprobs(self, scored: Sequence[Logprobs | None]) -> Fields:
        ids = [each.id if each else int(self.job.prompt[0]) for each in scored]
        specials, offsets = special_spellings(self._tokenizer), []
        for id in ids:
            offsets.append(self._offset)
            self._offset += len(self._decoder.add(id))
            if id in specials and (self._echo or "").startswith(specials[id], self._offset):
                self._offset += len(specials[id])  # Only a prompt's text shows special tokens.
        return {
            "tokens": [token_text(self._tokenizer, id) for id in ids],
            "token_logprobs": [each and each.logprob for each in scored],
            "top_logprobs": [each and self._likeliest(each) for each in scored],
            "text_offset": offsets,
        }

    def _likeliest(self, scored: Logprobs) -> dict[str, float]:
        """The chosen token is always among them. Of those with one text, the likeliest counts."""
        likeliest: dict[str, float] = {}
        for id, logprob in [*scored.top, (scored.id, scored.logprob)]:
            likeliest.setdefault(token_text(self._tokenizer, id), logprob)
        return likeliest


class ChatChoice:
    """Of /v1/chat/completions."""

    id_prefix, whole_kind, piece_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, tokenizer: Tokenizer, has_tools: bool) -> None:
        self.job, self._tokenizer = job, tokenizer
        self._reader = ReplyReader.of(job, tokenizer, has_tools)
        self._calls, self._has_begun = 0, False

    def piece(self, update: Update) -> Fields:
        delta: Fields = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        for kind, text, name in self._reader.read("".join(update.pieces), update.is_last):
            if kind == "call":
                call = {"index": self._calls, "id": f"call_{secrets.token_hex(12)}"}
                call |= {"type": "function", "function": {"name": name, "arguments": text}}
                delta.setdefault("tool_calls", []).append(call)
                self._calls += 1
            else:
                field = "content" if kind == "answer" else "reasoning_content"
                delta[field] = delta.get(field, "") + text
        reason = _finish_reason(self.job, update)
        return {
            "delta": delta,
            "logprobs": None if self.job.top is None else self._logprobs(update),
            "finish_reason": "tool_calls" if self._calls and reason == "stop" else reason,
        }

    def whole(self, update: Update) -> Fields:
        choice = self.piece(update)
        message = choice.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message} | choice

    def _logprobs(self, update: Update) -> Fields:
        has_stop_token = update.is_last and len(self.job.logprobs) > len(self.job.ids)
        content = [
            self._token(each.id, each.logprob)
            | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in update.logprobs[: -1 if has_stop_token else None]
        ]
        return {"content": content, "refusal": None}

    def _token(self, id: int, logprob: float) -> Fields:
        text = token_text(self._tokenizer, id)
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": [*text.encode()] if is_whole else None}


def _finish_reason(job: Job, update: Update) -> str | None:
    if not update.is_last:
        return None
    return "stop" if job.ended_by == "stop" else "length"
