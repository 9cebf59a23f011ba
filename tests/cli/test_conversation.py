"""`chat`, and the flags that it shares with `generate`."""

import io
import sys

from bitfold import models
from bitfold.cli import main
from bitfold.cli.conversation import show_reply

from ..models.checkpoints import TEMPLATE, edit_json
from ..models.reciting import recite
from .test_commands import shell  # noqa: F401

# ruff: noqa: F811
SYSTEM = {"role": "system", "content": "the mat"}


def test_a_chat_remembers_its_turns(shell, int4_folder, monkeypatch):
    lm, messages, expected = models.load(int4_folder), [SYSTEM], ""
    for line in ("cat", "dog"):
        messages.append({"role": "user", "content": line})
        answer = models.generate(lm, messages, max_tokens=4, frequency_penalty=1).text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat\n\ndog\n")))
    flags = "--system", "the mat", "--max-tokens", 4, "--frequency-penalty", 1
    assert shell.text("chat", int4_folder, *flags) == expected


def test_a_chat_shows_thinking_apart_and_sends_it_back(folder, monkeypatch, capsys):
    edit_json(folder / "tokenizer_config.json", chat_template="{# </think> #}" + TEMPLATE)
    tokenizer, reply = models.load(folder).tokenizer, "<think>\nHm.\n</think>\n\nYes"
    prompts = recite(monkeypatch, [*tokenizer.encode(reply), 1])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat\ndog\n")))
    assert main(["chat", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert out == "Yes\n" * 2 and err.count("Hm.\n") == 2 and reply in tokenizer.decode(prompts[-1])


def test_each_call_is_shown_as_a_line_of_json(capsys):
    show_reply([{"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}] * 2)
    assert capsys.readouterr().out == '{"name": "f", "arguments": {}}\n' * 2


def test_the_flags_of_generate_are_its_options(shell, int4_folder, tmp_path):
    models.save(folder := tmp_path / "model", lm := models.load(int4_folder))
    edit_json(folder / "generation_config.json", do_sample=True, temperature=1.5, max_new_tokens=7)
    flags = "--model-defaults --seed 2 --min-p 0.1 --stop zzz --logprobs 1".split()  # noqa: SIM905
    result = shell.json("generate", folder, "cat", "--system", "the mat", *flags)
    chat = [SYSTEM, {"role": "user", "content": "cat"}]
    expected = models.generate(lm, chat, max_tokens=7, temperature=1.5, seed=2, min_p=0.1)
    assert result["ids"] == [each["id"] for each in result["logprobs"]] == expected.ids


def test_generate_follows_the_schema_in_a_file(shell, int4_folder, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": [["café"]]}', "utf-16")
    assert shell.json("generate", int4_folder, "cat", "--schema", schema)["text"] == '["café"]'
    assert (
        "was cut"
        in shell.run("generate", int4_folder, "a", "--schema", schema, "--max-tokens", 1)[2]
    )
    schema.write_bytes(b'\xef\xbb\xbf{\r\n"type": "string",\r\n}')
    assert "Correct the file" in shell.error("generate", int4_folder, "cat", "--schema", schema)
    schema.write_bytes(b'\xef\xbb\xbf{\r\n"uniqueItems": true\r\n}')
    assert "uniqueItems" in shell.error("generate", int4_folder, "cat", "--schema", schema)


def test_a_flag_that_would_do_nothing_is_refused(shell, int4_folder, tmp_path):
    (tools := tmp_path / "tools.json").write_text('[{"name": "add"}]')
    for flags, words in {
        ("--logprobs", 1): "--json",
        ("--system", "a", "--raw"): "--raw",
        ("--template-option", "a"): "NAME=VALUE",
        ("--template-option", "enable_thinking=false"): "does not use enable_thinking",
        ("--tools", tools): "does not use tools",
    }.items():
        assert words in shell.error("generate", int4_folder, "cat", *flags)
    assert "more memory" in shell.error("serve", int4_folder, "--memory", 0)
    assert "empty" in shell.error("serve", int4_folder, "--api-key", "")
    assert "--open" in shell.error("serve", "never loaded", "--host", "0.0.0.0")
    assert "only one" in shell.error("serve", "never loaded", "--open", "--api-key", "a")
    assert "no origin" in shell.error("serve", "never loaded", "--allow-origin", "page.invalid")
