"""`bitfold tune`: tunes a quantized language model into a folder, saying how it goes."""

import dataclasses
import statistics
from typing import Annotated

import typer

from bitfold.cli.commands.common import Json, ModelArgument, Out, Overwrite, TextOption
from bitfold.cli.console import note, show
from bitfold.cli.heap import keeping_freed_memory
from bitfold.errors import InputError
from bitfold.io.paths import expanded
from bitfold.io.scratch import check_room, work_beside

_NOTES = 10


class _Notes:
    """Prints a line for each tenth of a stage, so that a log shows progress too."""

    def __init__(self) -> None:
        self._printed: tuple[str, int] | None = None
        self._recent: list[float] = []

    def __call__(self, stage: str, done: float, kl: float | None) -> None:
        self._recent += [] if kl is None else [kl]
        if self._printed != (place := (stage, int(_NOTES * done))):
            score = f", training KL {statistics.fmean(self._recent):.4f}" if self._recent else ""
            note(f"{stage}: {done:.0%}{score}")
            self._printed, self._recent = place, []


def tune(
    model: ModelArgument,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="Its float original.")],
    out: Out,
    text: TextOption = None,
    minutes: Annotated[float | None, typer.Option(help="How long. The default is 20.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many steps, instead.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Distil a quantized language model against its original. It resumes if interrupted."""
    from bitfold import models
    from bitfold.io.tensors import read_metadata
    from bitfold.models.checkpoint.folders import check_destination
    from bitfold.models.evaluation.quality import sampled_text
    from bitfold.models.language_model import unwrap_decoder

    if minutes is not None and steps is not None:
        raise InputError("--minutes and --steps both say when to stop. Give only one.")
    out, minutes = expanded(out), 20 if minutes is None else minutes
    check_destination(out, overwrite)
    if out.exists() and expanded(model).exists() and out.samefile(expanded(model)):
        raise InputError(f"{out} is the model itself, and tuning may not improve it. Name another.")
    lm, original = unwrap_decoder(models.load(model)), unwrap_decoder(models.load(reference))
    lm.tokenizer.encode("")  # The last scores need one.
    check_room(out, 2 * lm.weight_bytes)  # The work so far lies beside the result.
    state = work_beside(out, "tuning")
    if state.is_file() and read_metadata(state):
        note(f"Resuming from {state}.")
    try:
        with keeping_freed_memory():
            tuned = models.tune(
                lm,
                original,
                text=text,
                minutes=minutes,
                steps=steps,
                state=state,
                progress=_Notes(),
            )
    except (KeyboardInterrupt, SystemExit):
        note("Interrupted. The same command resumes the work.")
        raise
    scored = sampled_text(dataclasses.replace(original, tokenizer=lm.tokenizer))
    before, after = (models.evaluate(each, reference=original, **scored).kl for each in (lm, tuned))
    if text is None and (after or 0) > (before or 0):  # A user's text is another objective.
        note("Tuning did not lower the KL, so the model is saved as it was. Try a longer run.")
        tuned, after = lm, before
    models.save(out, tuned, overwrite=overwrite)
    state.unlink()
    summary = f"KL on unseen text of the original's went from {before:.4f} to {after:.4f}"
    show(as_json, {"kl_before": before, "kl": after, "path": str(out)}, f"Wrote {out}: {summary}")
