"""Turns conversations and texts into the tokens that supervised fine-tuning learns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bitfold.errors import InputError, UsageError
from bitfold.models.inputs.chat import Message
from bitfold.models.inputs.tokenizer import Tokenizer, opened_thinking, reply_format, start_ids
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files


class Example(NamedTuple):
    ids: list[int]
    learned: int  # How many of the last tokens count in the loss.


def encode_examples(lm: LanguageModel, records: Iterable[Any]) -> Iterator[Example]:
    """Yields an example for each text, and for each answer in a conversation."""
    encoder = ExampleEncoder(lm.tokenizer)
    for number, record in enumerate(records, start=1):
        try:
            for example in encoder(record):
                lm.check_length(len(example.ids), "It")
                lm.check_ids(example.ids, "It")
                yield example
        except (InputError, UsageError) as error:
            raise InputError(f"Example {number} cannot be learned. {error}") from None


class ExampleEncoder:
    """An answer follows exactly the prompt that generation would give the model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = self._of_whole_chats = tokenizer
        self._stops = tokenizer.named_ids("eos_token")
        if template := tokenizer.chat_template:  # Some write a last answer unlike earlier ones.
            template = "{% set add_generation_prompt = false %}" + template
            whole = {**tokenizer.files, files.CHAT_TEMPLATE: template.encode()}
            self._of_whole_chats = Tokenizer(whole)

    def __call__(self, record: Any) -> Iterator[Example]:
        match record:
            case {"messages": [*messages]} if all(isinstance(each, Mapping) for each in messages):
                turns = [i for i, each in enumerate(messages) if i and _is_learned(each)]
                if not turns:
                    raise InputError("It has no answer from the assistant. Add one.")
                for turn in turns:
                    yield self._turn(messages[:turn], messages[turn], record.get("tools"))
            case {"text": str(text)}:
                ids = start_ids(self._tokenizer) + self._tokenizer.encode(text, special=False)
                ids += self._stops[:1]
                if text.strip() and len(ids) > 1:
                    yield Example(ids, len(ids) - 1)
            case _:
                raise InputError('Give a record with a list of "messages", or with a "text".')

    def _turn(self, before: Sequence[Message], answer: Message, tools: Any) -> Example:
        def chat_with(answer: Message) -> list[int]:
            return self._of_whole_chats.encode_chat([*before, answer], tools=tools)

        prompt, whole = self._tokenizer.encode_chat(before, tools=tools), chat_with(answer)
        if whole[: len(prompt)] == prompt:
            ids = whole[len(prompt) :]
        else:  # The template drops a part of the prompt once it is answered.
            whole = chat_with({**answer, "reasoning_content": None})
            others = (chat_with({"role": "assistant", "content": text}) for text in "a0")
            start = min(_common_length(whole, other) for other in others)
            ids = self._rest_of_thinking(prompt, answer.get("reasoning_content")) + whole[start:]
        end = next((place + 1 for place, id in enumerate(ids) if id in self._stops), None)
        if end is None:
            raise InputError('The chat template ends no answer with a stop token. Give a "text".')
        return Example(prompt + ids[:end], end)

    def _rest_of_thinking(self, prompt: list[int], thinking: str | None) -> list[int]:
        """Returns the tokens that fill and close any thinking that `prompt` opens."""
        tokenizer = self._tokenizer
        if (marks := opened_thinking(tokenizer, prompt)) is None:
            return []
        closing = tokenizer.encode(reply_format(tokenizer).padding.join(["", marks[1], "", ""]))
        return (
            tokenizer.encode(thinking or "", special=False) + closing[len(start_ids(tokenizer)) :]
        )


def _is_learned(message: Message) -> bool:
    """As in OpenAI's files for fine-tuning, an answer with a weight of 0 is only context."""
    if (weight := message.get("weight", 1)) not in (0, 1, None):
        raise InputError(f"A message has the weight {weight!r:.40}. Give it 0 or 1.")
    return message.get("role") == "assistant" and weight != 0


def _common_length(first: list[int], second: list[int]) -> int:
    return next((i for i, id in enumerate(first) if second[i : i + 1] != [id]), len(first))
