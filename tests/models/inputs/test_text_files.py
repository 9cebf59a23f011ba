import csv
import gzip
import io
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


def as_table(texts, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(enumerate(["Text", *texts]))
    return out.getvalue().encode("utf-8-sig")


VARIANTS = {
    "a.txt": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "a.txt.gz": gzip.compress(PLAIN.encode()),
    "a.jsonl": RECORDS.encode(),
    "A.NDJSON": ("\n" + RECORDS.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "c4.json.gz": gzip.compress(RECORDS.encode()),
    "a.csv": as_table(LINES),
    "a.TSV.GZ": gzip.compress(as_table(LINES, "\t")),
    "chats.jsonl": MESSAGES.encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_gives_what_its_plain_text_gives(name, lm, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name])
    (tmp_path / "plain").write_text(PLAIN.rstrip("\n"), "utf-8")
    pieces = list(text_files.read_pieces(tmp_path / name, 100))
    assert "".join(pieces) == PLAIN and set(map(len, pieces[:-1])) == {100}
    assert (corpus.from_file(lm, tmp_path / name) == corpus.from_file(lm, tmp_path / "plain")).all()


TEXTS = ['a, "b"', "", " two\nlines\n", "\N{LINE SEPARATOR}\t日本"]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.jsonl", "\n\n".join(json.dumps({"text": text}) for text in TEXTS).encode(), TEXTS),
        ("a.csv", as_table(TEXTS) + b"\r\n \r\n", TEXTS),
        ("a.tsv", as_table(TEXTS, "\t"), TEXTS),
        ("a.csv", b"text\ncat\n\ndog\n", ["cat", "", "dog"]),
        ("a.txt", b'{"text": "cat"}\r\n\r\n dog', ['{"text": "cat"}', "", " dog"]),
        ("a.jsonl", MESSAGES.encode(), ["\n".join(LINES)]),
    ],
    ids=range(6),
)
def test_each_record_is_one_text(name, content, texts, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert list(text_files.read_texts(tmp_path / name)) == texts


def test_the_start_of_a_line_is_read_before_its_end_arrives(tmp_path):
    def write():
        with pipe.open("w") as file:
            print("the cat " * 99, end="", file=file, flush=True)
            assert is_read.wait(60)

    os.mkfifo(pipe := tmp_path / "pipe")
    is_read, writer = threading.Event(), threading.Thread(target=write)
    writer.start()
    assert next(text_files.read_pieces(pipe, 11)) == "the cat the" and writer.is_alive()
    is_read.set()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1\x15\x04\xff", "does not read Parquet"),
        ("a.Parquet.gz", gzip.compress(b"PAR1\x15"), "does not read Parquet"),
        ("a.xz", lzma.compress(b"cat"), "does not read xz"),
        ("a", gzip.compress(b"cat"), "not UTF-8"),
        ("a.csv", "text\ncat".encode("utf-16"), "not UTF-8"),
        ("a.gz", gzip.compress(PLAIN.encode())[:-20], "damaged gzip"),
        ("a.CSV", b"id;text\n1;cat\n", "is a CSV table whose first row is .'id;text'"),
        ("a.csv", b'id, text\n1, "cat"\n', "first row is .'id', ' text'"),
        ("a.csv", b"", "is empty"),
        ("a.csv", b"id,text\n1,cat\n2,cat, dog\n", "Line 3 .*3 fields"),
        ("a.csv", b'text\n"cat\ndog\n', "Line 3 .*quotes"),
        ("a.json", b'[\n{"text": "cat"}\n]', "Line 1 .* not a JSON record"),
        ("a.jsonl", b'{"sentence": "cat"}', '"text" or "messages"'),
        ("a.jsonl", b'{"text": "cat"}\n{"text": null}', "Line 2"),
        ("a.jsonl", b'{"text": ""}', "is empty"),
        ("a.jsonl", b'{"messages": [{"value": "cat"}]}', "Line 1"),
    ],
    ids=range(16),
)
def test_any_other_file_is_refused_with_the_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(text_files.read_pieces(tmp_path / name, 100))


def test_a_cell_may_hold_a_long_document(tmp_path):
    (tmp_path / "a.csv").write_text(f"id,text\n1,{'cat ' * 40_000}\n")
    assert list(text_files.read_texts(tmp_path / "a.csv")) == ["cat " * 40_000]
