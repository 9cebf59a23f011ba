"""Checked reads of a model folder's JSON files."""

import dataclasses
import reprlib
import sys
from typing import Any

from bitfold.models.files import CONFIG

_MOST_LAYERS = 4096


@dataclasses.dataclass(frozen=True)
class Settings:
    """The JSON object in `file`, in which null means the same as absent."""

    values: dict[str, Any]
    file: str = CONFIG

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None:
            value = default
        if value is None:
            raise ValueError(f"{self.file} has no {key}. Restore the file.")
        if not isinstance(value, kind):
            shown = reprlib.repr(value)
            raise ValueError(f"{self.file} has {key} = {shown}, of the wrong type. Correct it.")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, (int, float), default)
        if not 0 < value <= sys.float_info.max:
            raise ValueError(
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

    def extent(self, key: str, default: int | None = None) -> tuple[int, int]:
        """A height and a width, which are given as one number, as a list or by name."""
        value = self.get(key, (int, list, dict), default)
        if isinstance(value, dict):
            value = [value.get("height"), value.get("width")]
        sides = Settings({key: [value] * 2 if isinstance(value, int) else value}, self.file)
        match sides.sizes(key):
            case height, width:
                return height, width
        raise ValueError(f"{self.file} has {key} = {value}. Give it a height and a width.")

    def layer_count(self, key: str) -> int:
        is_list = isinstance(self.values.get(key), list)
        layers = sum(self.sizes(key)) if is_list else self.size(key)
        if layers > _MOST_LAYERS:
            raise ValueError(
                f"{self.file} has {key} = {self.values[key]}. At most {_MOST_LAYERS} are supported."
            )
        return layers

    def choice(self, key: str, options: Any, default: str | None = None) -> str:
        value: str = self.get(key, str, default)
        if value not in options:
            raise ValueError(
                f"{self.file} has {key} = {value!r}, which is not supported. "
                f"Supported: {', '.join(options)}."
            )
        return value
