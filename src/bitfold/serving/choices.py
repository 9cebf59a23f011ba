"""Formats a job's output as one of a response's `choices`, whole or in streamed pieces."""

import functools
import json
from collections.abc import Sequence

from bitfold.models.generation import replies
from bitfold.models.generation.jobs import Job, Logprobs, Update
from bitfold.models.generation.tool_calls import Fields
from bitfold.models.inputs.tokenizer import TextDecoder, Tokenizer, special_spellings, token_bytes


class TextChoice:
    """A choice of /v1/completions. With `echo`, its text and logprobs start with the prompt."""

    id_prefix, whole_kind, piece_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, tokenizer: Tokenizer, echo: str | None) -> None:
        self.job, self._tokenizer, self._echo, self._offset = job, tokenizer, echo, 0
        self._bytes = functools.cache(functools.partial(token_bytes, tokenizer))
        self._decoder = TextDecoder(tokenizer, job.prompt.tolist() if echo is None else ())
        if echo is not None and job.top is not None:
            job.prompt_logprobs = []

    def piece(self, update: Update) -> Fields:
        job = self.job
        if (
            self._echo
            and job.ids
            and TextDecoder(self._tokenizer, job.prompt).continues(job.ids[0])
        ):
            # The new text has that character, so the echo keeps what decodes alike either way.
            pairs = zip(
                self._echo, self._tokenizer.decode([*job.prompt, *job.ids[:3]]), strict=False
            )
            self._echo = self._echo[: next((i for i, (a, b) in enumerate(pairs) if a != b), None)]
        text = (self._echo or "") + replies.joined(update.pieces)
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
            "tokens": [self._text(id) for id in ids],
            "token_logprobs": [each and each.logprob for each in scored],
            "top_logprobs": [each and self._likeliest(each) for each in scored],
            "text_offset": offsets,
        }

    def _text(self, id: int) -> str:
        """As in OpenAI's API, a token that holds part of a character is spelled by its bytes."""
        try:
            return self._bytes(id).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(id))

    def _likeliest(self, scored: Logprobs) -> dict[str, float]:
        """Always includes the chosen token. Of tokens with equal text, the likeliest is kept."""
        likeliest: dict[str, float] = {}
        for id, logprob in [*scored.top, (scored.id, scored.logprob)]:
            likeliest.setdefault(self._text(id), logprob)
        return likeliest


class ChatChoice:
    """A choice of /v1/chat/completions."""

    id_prefix, whole_kind, piece_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self._bytes = job, functools.cache(functools.partial(token_bytes, tokenizer))
        self._calls, self._has_begun = 0, False

    def piece(self, update: Update) -> Fields:
        fields = (replies.delta if self._has_begun else replies.message)(update.pieces)
        self._has_begun = True
        if "tool_calls" in fields:
            fields["tool_calls"] = list(map(self._call, fields["tool_calls"]))
        reason = _finish_reason(self.job, update)
        return {
            "delta": fields,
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

    def _call(self, call: Fields) -> Fields:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        index, self._calls = self._calls, self._calls + 1
        return {"index": index} | call | {"function": call["function"] | {"arguments": arguments}}

    def _logprobs(self, update: Update) -> Fields:
        has_stop_token = update.is_last and len(self.job.logprobs) > len(self.job.ids)
        content = [
            self._token(each.id, each.logprob)
            | {"top_logprobs": [self._token(*other) for other in each.top]}
            for each in update.logprobs[: -1 if has_stop_token else None]
        ]
        return {"content": content, "refusal": None}

    def _token(self, id: int, logprob: float) -> Fields:
        text = self._bytes(id).decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": [*self._bytes(id)]}


def _finish_reason(job: Job, update: Update) -> str | None:
    if not update.is_last:
        return None
    return "stop" if job.ended_by == "stop" else "length"
