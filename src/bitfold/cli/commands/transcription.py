"""`bitfold transcribe`: the words of recordings, as text or subtitles."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from bitfold.cli.commands.common import ModelArgument
from bitfold.cli.console import note, write
from bitfold.errors import InputError
from bitfold.io.atomic import atomic_file
from bitfold.io.paths import expanded
from bitfold.progress_bars import progress_bar


def transcribe(
    model: ModelArgument,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Audio or video files.")],
    format: Annotated[
        Literal["text", "json", "srt", "vtt"],
        typer.Option(case_sensitive=False, help="All but text have the times of segments."),
    ] = "text",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a file for each here, not to standard output."),
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="The spoken language, such as en. By default it is detected.")
    ] = None,
    task: Annotated[
        Literal["transcribe", "translate"] | None,
        typer.Option(case_sensitive=False, help="translate writes English."),
    ] = None,
    prompt: Annotated[str, typer.Option(help="Text whose spellings and style to follow.")] = "",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files in DIR.")] = False,
) -> None:
    """Write down the speech in recordings, with a Whisper model."""
    from bitfold import models
    from bitfold.models.speech.subtitles import WRITERS

    files = list(map(expanded, files))
    for file in files:
        file.open("rb").close()  # A mistyped name should not wait for the files before it.
    if out is None and len(files) > 1 and format in ("srt", "vtt"):
        raise InputError(f"Each recording needs its own {format} file. Give --out DIR.")
    suffix = ".txt" if format == "text" else f".{format}"
    targets = _targets(files, expanded(out), suffix, overwrite) if out else {}
    loaded = models.load(model)
    for file in files:
        with progress_bar("Transcribing") as progress:
            result = models.transcribe(
                loaded, file, language, task=task, prompt=prompt, progress=progress
            )
        if target := targets.get(file):
            with atomic_file(target, overwrite=overwrite) as draft:
                draft.write_text(WRITERS[format](result), "utf-8")
            note(f"Wrote {target}.")
        else:
            write(WRITERS[format](result), end="")


def _targets(files: list[Path], folder: Path, suffix: str, overwrite: bool) -> dict[Path, Path]:
    sources: dict[Path, Path] = {}
    for file in files:
        if (target := folder / (file.stem + suffix)) in sources:
            raise InputError(f"{sources[target]} and {file} would both write {target}. Rename one.")
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} already exists. To replace it, pass --overwrite.")
        sources[target] = file
    folder.mkdir(parents=True, exist_ok=True)
    return {file: target for target, file in sources.items()}
