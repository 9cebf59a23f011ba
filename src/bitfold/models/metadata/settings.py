"""Checked reads of a model's settings, which notice the keys that nobody read.

A key that the file's own library applies, and that changes results, is either read or refused by
`require` or `require_unread`. Each reader then ends with `refuse_unknown`, or, for a file whose own
library ignores keys that it does not know, with `warn_of_unknown`.
"""

import dataclasses
import fnmatch
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Self

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.models.metadata.files import CONFIG, parse_json

_MAX_LAYERS = 4096
_MAX_NAMED = 8


@dataclasses.dataclass(frozen=True)
class Settings:
    """The JSON object in `file`, in which null means the same as absent."""

    values: dict[str, Any]
    file: str = CONFIG
    _read: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def parse(cls, side_files: Mapping[str, bytes], file: str) -> Self:
        """A file that the folder lacks has no settings."""
        return cls(parse_json(side_files.get(file, b"{}"), file), file)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """What is read from the result counts as read from these settings too."""
        self._read.update(defaults.keys() - self.values.keys())
        return dataclasses.replace(self, values={**defaults, **self.values})

    def section(self, key: str, default: dict[str, Any] | None = None) -> "Settings":
        return Settings(self.get(key, dict, default), self.file)

    def has(self, key: str) -> bool:
        """Whether the key has a value other than null, or an empty list or object."""
        self._read.add(key)
        return _is_set(self.values.get(key))

    def ignore(self, keys: str) -> None:
        """Counts these keys, between spaces, as read. They are known to change no result."""
        self._read.update(keys.split())

    def require(self, key: str, supported: Any) -> None:
        """Refuses a setting that is known to change results, unless it has this value."""
        if self.has(key) and not _equal(self.values[key], supported):
            advice = "Remove it to run without" if supported is None else f"Supported: {supported}"
            raise InputError(
                f"{self.file} has {key} = {reprlib.repr(self.values[key])}, which is not "
                f"supported. {advice}."
            )

    def require_unread(self, **supported: Any) -> None:
        """As `require`, for those of the keys that nothing has read."""
        for key in sorted(supported.keys() - self._read):
            self.require(key, supported[key])

    def refuse_unknown(self, harmless: str, **neutral: Any) -> None:
        """Refuses the keys that were not read.

        `harmless` lists those that change nothing, as shell patterns between spaces. Those in
        `neutral` change nothing as long as they have the value given there.
        """
        if unknown := self._unknown(harmless, neutral):
            raise InputError(
                f"{self.file} has {unknown}, which is not supported, and may change the results."
            )

    def warn_of_unknown(self, harmless: str, **neutral: Any) -> None:
        """Names the keys that `refuse_unknown` would refuse, in case one is misspelled or new."""
        if unknown := self._unknown(harmless, neutral):
            warn(f"{self.file} has {unknown}, which bitfold does not apply.")

    def _unknown(self, harmless: str, neutral: Mapping[str, Any]) -> str:
        patterns = harmless.split()
        keys = [
            key
            for key, value in self.values.items()
            if key not in self._read
            and _is_set(value)
            and not _equal(value, neutral.get(key))
            and not any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
        ]
        return ", ".join(key[:80] for key in keys[:_MAX_NAMED]) + ", ..." * (len(keys) > _MAX_NAMED)

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        if value is None:
            value = default
        if value is None:
            raise InputError(f"{self.file} has no {key}. Restore the file.")
        if not isinstance(value, kind):
            shown = reprlib.repr(value)
            raise InputError(f"{self.file} has {key} = {shown}, of the wrong type. Correct it.")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, (int, float), default)
        if not 0 < value <= sys.float_info.max:
            raise InputError(
                f"{self.file} has {key} = {value}, which must be positive. Correct it."
            )
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(Settings({key: value}, self.file).number(key) for value in self.get(key, list))

    def size(self, key: str, default: int | None = None) -> int:
        self.get(key, int, default)
        return int(self.number(key, default))

    def sizes(self, key: str, default: Any = None) -> tuple[int, ...]:
        values = self.get(key, (list, tuple), default)
        return tuple(Settings({key: value}, self.file).size(key) for value in values or [None])

    def choices(self, key: str, options: Sequence[str], default: list[str]) -> list[str]:
        """A list of as many options as `default` has, such as one for each layer."""
        values: list[str] = self.get(key, list, default)
        if len(values) != len(default) or not all(each in options for each in values):
            raise InputError(
                f"{self.file} needs {len(default)} {key}, each {' or '.join(options)}."
            )
        return values

    def extent(self, key: str, default: int | None = None) -> tuple[int, int]:
        """A height and a width, which are given as one number, as a list or by name."""
        value = self.get(key, (int, list, dict), default)
        if isinstance(value, dict):
            value = [value.get("height"), value.get("width")]
        sides = Settings({key: [value] * 2 if isinstance(value, int) else value}, self.file)
        match sides.sizes(key):
            case height, width:
                return height, width
        raise InputError(f"{self.file} has {key} = {value}. Give it a height and a width.")

    def layer_count(self, key: str) -> int:
        is_list = isinstance(self.values.get(key), list)
        layers = sum(self.sizes(key)) if is_list else self.size(key)
        if layers > _MAX_LAYERS:
            raise InputError(
                f"{self.file} has {key} = {self.values[key]}. At most {_MAX_LAYERS} are supported."
            )
        return layers

    def choice(self, key: str, options: Any, default: str | None = None) -> str:
        value: str = self.get(key, str, default)
        if value not in options:
            raise InputError(
                f"{self.file} has {key} = {value!r}, which is not supported. "
                f"Supported: {', '.join(options)}."
            )
        return value


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, list | dict) and not value)


def _equal(value: Any, other: Any) -> bool:
    return (value == other) is True  # GGUF's lists of numbers are NumPy arrays.
