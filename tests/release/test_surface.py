"""A program or a script that follows the release's manual still works."""

import json
import re

import pytest

from . import surface

RELEASED = json.loads(surface.FILES.with_name("surface.json").read_bytes())
# What was broken on purpose. Each has an upgrade step in CHANGELOG.md.
CHANGED = {"DecoderFamily.table", "Family.width", "Method.doubt", "Tokenizer.decode_stream"}
NEW_DEFAULTS = {("serve", "--slots"): "16"}


def breaks(old, new):
    """Lists the parameters through which a call that suited `old` could now go wrong."""
    kinds = {name: description.partition(" ")[0] for name, description in (old | new).items()}
    by_place = [name for name in old if old[name].startswith("positional")]
    found = [] if list(new)[: len(by_place)] == by_place else ["the order"]
    for name, description in old.items():
        kind, _, default = description.partition(" ")
        now, _, new_default = new.get(name, "gone").partition(" ")
        is_kept = now == kind or (now == "positional_or_keyword" and kind.endswith("_only"))
        if not is_kept or default not in ("", new_default):
            found.append(name)
    added = (name for name in new if name not in old and not kinds[name].startswith("var"))
    return found + [name for name in added if " " not in new[name]]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b=1, c=3, d=4: 0, []),
        (lambda a, b=2, *, c=3: 0, ["b"]),
        (lambda a, b, *, c=3: 0, ["b"]),
        (lambda a, *, b=1, c=3: 0, ["b"]),
        (lambda a, d=4, b=1, *, c=3: 0, ["the order"]),
        (lambda a, b=1: 0, ["c"]),
        (lambda a, b=1, *, c=3, d: 0, ["d"]),
    ],
)
def test_a_changed_signature_is_noticed(function, expected):
    old = surface.parameters(lambda a, b=1, *, c=3: 0)
    assert breaks(old, surface.parameters(function)) == expected


def test_every_name_takes_the_arguments_that_it_took():
    broken = {}
    for name, members in RELEASED["names"].items():
        now = surface.describe(surface.resolve(name))
        for member, old in members.items():
            found = breaks(old or {}, now[member] or {}) if member in now else ["gone"]
            if found:
                broken[f"{name.rpartition('.')[2]}.{member}".rstrip(".")] = found
    assert {name: found for name, found in broken.items() if name not in CHANGED} == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command):
    old, new = dict(RELEASED["flags"][command]), surface.flags(command)
    was, now = (re.findall(r"\[?\w+", each.pop("usage")) for each in (old, new))
    assert now == was
    for flag, was in old.items():
        assert set(was["choices"]) <= set(new[flag]["choices"]), flag
        default = NEW_DEFAULTS.get((command, flag), was["default"])
        assert default in (None, new[flag]["default"]), flag
    assert all(old[flag]["required"] for flag in new if new[flag]["required"])


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in ("demo", "plot", "tune")))
        for name in RELEASED["keys"]
    ],
)
def test_a_command_keeps_its_json_keys(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert set(RELEASED["keys"][command]) <= surface.json_keys(command, tmp_path)
