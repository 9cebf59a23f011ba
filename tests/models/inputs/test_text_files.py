import gzip
import json
import lzma
import os
import threading

import pytest

from bitfold.models.compress import corpus
from bitfold.models.inputs import text_files

from ..checkpoints import TEXT

LINES = TEXT.split(" . ")
PLAIN = "".join(f"{line}\n" for line in LINES)
RECORDS = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES)
MESSAGES = json.dumps(
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": LINES[0]}]},
            {"role": "assistant", "content": None, "tool_calls": []},
            *({"role": "user", "content": line} for line in LINES[1:]),
        ]
    }
)
VARIANTS = {
    "a.txt": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "a.txt.gz": gzip.compress(PLAIN.encode()),
    "a.jsonl": RECORDS.encode(),
    "no-suffix": ("\n" + RECORDS.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "c4.json.gz": gzip.compress(RECORDS.encode()),
    "chats.jsonl": MESSAGES.encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_gives_what_its_plain_text_gives(name, lm, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name])
    (tmp_path / "plain").write_text(PLAIN.rstrip("\n"), "utf-8")
    pieces = list(text_files.read_pieces(tmp_path / name, 100))
    assert "".join(pieces) == PLAIN and set(map(len, pieces[:-1])) == {100}
    assert (corpus.from_file(lm, tmp_path / name) == corpus.from_file(lm, tmp_path / "plain")).all()


def test_prose_may_start_with_a_brace_and_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=['{"a": 1}\nthe cat']).start()
    assert text_files.read_start(pipe, 12) == '{"a": 1}\nthe'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a", b"PAR1\x15\x04\xff", "is a Parquet file"),
        ("a.gz", gzip.compress(b"PAR1\x15"), "is a Parquet file"),
        ("a.CSV", b"id,text\n1,cat\n", "is a CSV table"),
        ("a.xz", lzma.compress(b"cat"), "xz"),
        ("a.docx", b"PK\x03\x04\xff", "ZIP"),
        ("a.gz", gzip.compress(PLAIN.encode())[:-20], "damaged gzip"),
        ("a.json", b'[\n{"text": "cat"}\n]', "Line 1 .* not a JSON record"),
        ("a.jsonl", b'{"sentence": "cat"}', '"text" or "messages"'),
        ("a", b'{"text": "cat"}\n{"text": "do', "Line 2"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.jsonl", b'{"messages": [{"value": "cat"}]}', "Line 1"),
    ],
    ids=range(11),
)
def test_any_other_file_is_refused_by_its_real_name(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(text_files.read_lines(tmp_path / name))
