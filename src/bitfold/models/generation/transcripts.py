"""The text of a sequence as it grows, up to a stop string."""

from collections.abc import Iterable, Sequence

from bitfold.errors import InputError
from bitfold.models.generation.replies import Piece, ReplyReader, settled
from bitfold.models.inputs.tokenizer import TextDecoder, Tokenizer


class Transcript:
    """Text that may be the start of a stop string is held back until that is settled.

    Stop strings apply only to the answer, which without a `reader` is all of the text.

    Attributes:
      pieces: The text so far.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Iterable[int],
        stops: Sequence[str],
        reader: ReplyReader | None = None,
    ) -> None:
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError("stop takes strings that are not empty. For tokens, use stop_ids.")
        self.stops, self._decoder, self._held = stops, TextDecoder(tokenizer, prompt), ""
        self._reader = reader
        self.pieces: list[Piece] = []
        self.is_stopped = False

    def add(self, id: int) -> None:
        if self._reader and id in self._reader.spelled:
            self._extend(self._decoder.rest() + self._reader.spelled[id], is_last=False)
        else:
            self._extend(self._decoder.add(id), is_last=False)

    def close(self) -> None:
        if not self.is_stopped:
            self._extend(self._decoder.rest(), is_last=True)
            self._release()

    def _extend(self, text: str, is_last: bool) -> None:
        for piece in self._reader.read(text, is_last) if self._reader else [Piece("answer", text)]:
            if piece.kind == "answer":
                self._answer(self._held + piece.text)
            else:
                self._release()
                self.pieces.append(piece)
            if self.is_stopped:
                return

    def _answer(self, text: str) -> None:
        found = [place for stop in self.stops if (place := text.find(stop)) >= 0]
        self.is_stopped = bool(found)
        end = min(found) if found else settled(text, self.stops)
        self._held = "" if found else text[end:]
        if end:
            self.pieces.append(Piece("answer", text[:end]))

    def _release(self) -> None:
        if self._held:
            self.pieces.append(Piece("answer", self._held))
        self._held = ""
