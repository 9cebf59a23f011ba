"""A decoder whose layers are made of parts, and what follows from those parts alone."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

from bitfold.models.families.building_blocks import Shapes
from bitfold.models.families.parts import ATTENTION, MLP, RmsNorm
from bitfold.models.families.protocol import DecoderFamily, Positions, Sublayer
from bitfold.models.families.rope import Rope, Rotation
from bitfold.models.metadata.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerDecoder(DecoderFamily):
    """A family adds `read`, `body_shapes`, `block` and `final_norm`.

    Attributes:
      attention: Each layer's `Attention`, or a recurrent part in its place.
      mlp: Each layer's `GatedMlp`, or `Experts` in its place.
      norm: The kind of norm that the hidden states go through.
    """

    attention: tuple[Any, ...]
    mlp: tuple[Any, ...]
    norm: RmsNorm
    sublayers: ClassVar[tuple[Sublayer, ...]] = ATTENTION, MLP

    @classmethod
    def from_parts(cls, settings: Settings, attention: Any, mlp: Any, **given: Any) -> Self:
        """Takes a part for all layers or a list of each one's, and reads Llama's other keys."""
        layers = count_layers(settings)
        attention, mlp = (
            tuple(x if isinstance(x, list) else [x] * layers) for x in (attention, mlp)
        )
        rope = next((part.rope for part in attention if part.rope and part.rope.growth), None)
        stretched = int(rope.context * rope.growth) if rope else 0
        usual: dict[str, Any] = {"norm": RmsNorm.read(settings), "tied": read_tied(settings, False)}
        return cls(
            layers=layers,
            hidden_size=settings.size("hidden_size"),
            vocabulary=settings.size("vocab_size"),
            context=max(settings.size("max_position_embeddings"), stretched),
            attention=attention,
            mlp=mlp,
            **usual | given,
        )

    def layer_shapes(self, others: Shapes) -> Shapes:
        """Returns the shapes of all layers, each of which has `others` beside its parts."""
        shapes: Shapes = {}
        for index, (attention, mlp) in enumerate(zip(self.attention, self.mlp, strict=True)):
            own = others | attention.shapes(self.hidden_size) | mlp.shapes(self.hidden_size)
            shapes |= {f"{self.layers_name}.{index}.{name}": own[name] for name in own}
        return shapes

    def initial_state(self, index: int, capacity: int, dtype: str) -> Any:
        return self.attention[index].initial_state(capacity, dtype)

    def layer_kind(self, index: int) -> Hashable:
        return self.attention[index], self.mlp[index]

    def precompute(self, index: int, positions: Positions) -> Rotation | None:
        return rope.rotation(positions) if (rope := self.attention[index].rope) else None

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(part.window for part in self.attention)

    @property
    def rereads_after(self) -> tuple[int, ...]:
        ropes: list[Rope] = [part.rope for part in self.attention if part.rope]
        return tuple(
            sorted({rope.context for rope in ropes if rope.context and rope.long_divisors})
        )

    @property
    def float_matrices(self) -> tuple[str, ...]:
        parts = enumerate(self.mlp)
        return tuple(self.layer_prefix(i) + name for i, mlp in parts for name in mlp.float_matrices)


def count_layers(settings: Settings) -> int:
    return settings.layer_count("num_hidden_layers")


def read_tied(settings: Settings, default: bool) -> bool:
    return bool(settings.get("tie_word_embeddings", bool, default))


def read_window(settings: Settings) -> int | None:
    return settings.size("sliding_window") if settings.has("sliding_window") else None


def read_windows(settings: Settings, usually_slides: Sequence[bool]) -> tuple[int | None, ...]:
    """Returns each layer's window, by `layer_types` or else by `usually_slides`."""
    layers = len(usually_slides)
    if (window := read_window(settings)) is None:
        return (None,) * layers
    by_type = {"full_attention": None, "sliding_attention": window}
    usual = ["sliding_attention" if slides else "full_attention" for slides in usually_slides]
    return tuple(by_type[each] for each in settings.choices("layer_types", list(by_type), usual))


def all_but_every(period: int, layers: int) -> tuple[bool, ...]:
    """Marks all layers but the last of each `period`."""
    return tuple((index + 1) % period > 0 for index in range(layers))
