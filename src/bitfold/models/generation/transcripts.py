"""The text of a sequence as it grows, up to a stop string."""

from collections.abc import Iterable, Mapping, Sequence

from bitfold.errors import InputError
from bitfold.models.inputs.tokenizer import TextDecoder, Tokenizer


class Transcript:
    """Text that may be the start of a stop string is held back until that is settled.

    Attributes:
      pieces: The text so far.
      spelled: The text of special tokens that should show, by id.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Iterable[int], stops: Sequence[str]) -> None:
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError("stop takes strings that are not empty. For tokens, use stop_ids.")
        self.stops, self._decoder, self._held = stops, TextDecoder(tokenizer, prompt), ""
        self.pieces: list[str] = []
        self.spelled: Mapping[int, str] = {}
        self.is_stopped = False

    def add(self, id: int) -> None:
        self._extend(self._decoder.add(id) + self.spelled.get(id, ""), is_last=False)

    def close(self) -> None:
        if not self.is_stopped:
            self._extend(self._decoder.rest(), is_last=True)

    def _extend(self, piece: str, is_last: bool) -> None:
        text = self._held + piece
        found = [place for stop in self.stops if (place := text.find(stop)) >= 0]
        self.is_stopped = bool(found)
        end = min(found, default=len(text) if is_last else settled(text, self.stops))
        self._held = text[end:]
        if end:
            self.pieces.append(text[:end])


def settled(text: str, markers: Sequence[str]) -> int:
    """Returns the length of `text` without an end that more text could make into a marker."""
    places = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((i for i in places if any(m.startswith(text[i:]) for m in markers)), len(text))
