import dataclasses
import json

from bitfold import models
from bitfold.models.speech import subtitles

from ..models.speech_checkpoints import speech, write_sound
from .test_commands import shell  # noqa: F401


def test_transcribe_prints_or_writes_each_format(shell, whisper, whisper_folder, tmp_path):  # noqa: F811
    files = [write_sound(tmp_path / f"{seed}.a.wav", speech(0.9, seed)) for seed in range(2)]
    expected, command = [models.transcribe(whisper, f, "de") for f in files], ["transcribe"]
    command += [whisper_folder, *files, "--language", "German"]
    assert shell.run(*command)[1] == "".join(f"{each.text}\n" for each in expected)
    lines = shell.run(*command, "--format", "json")[1].split("\n")[:-1]
    assert list(map(json.loads, lines)) == list(map(dataclasses.asdict, expected))

    assert "Give --out" in shell.error(*command, "--format", "srt")
    command += ["--format", "srt", "--out", tmp_path / "new"]
    assert shell.run(*command)[0] == 0
    assert (tmp_path / "new/1.a.srt").read_text("utf-8") == subtitles.as_srt(expected[1])
    assert "--overwrite" in shell.error(*command)
    assert "would both write" in shell.error(*command, "--overwrite", files[0])
    assert "none.wav" in shell.error(*command, "--overwrite", tmp_path / "none.wav")
