"""BERT and DistilBERT."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    Params,
    Shapes,
    embed,
    layer_norm,
    linear,
    positions_of,
    with_biases,
)
from bitfold.models.families.protocol import TextEncoderFamily
from bitfold.models.families.transformer_encoder import ModuleNames, TransformerEncoder, read_stack
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_BY_ROWS = ".by_rows"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bert(TransformerEncoder, TextEncoderFamily):
    base_prefix, _default_tokenizer = "bert.", "BertTokenizer"
    names = ModuleNames(
        layers="encoder.layer",
        qkv=tuple(f"attention.self.{name}" for name in ("query", "key", "value")),
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    )
    _pooler_activation, _classifier = staticmethod(jnp.tanh), "classifier"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(
            **read_text_sizes(settings),
            **read_stack(settings),
            epsilon=settings.number("layer_norm_eps", 1e-12),
            segments=settings.size("type_vocab_size", 2),
        )

    @property
    def embeddings(self) -> tuple[str, ...]:
        return tuple(self._embedding_shapes())

    def shapes(self) -> Shapes:
        hidden = self.hidden_size
        norm = with_biases({f"{self.prefix}embeddings.LayerNorm": (hidden,)})
        head: Shapes = {
            self._pooler: (hidden, hidden),
            self._classifier: (hidden, len(self.labels)),
        }
        if self.task != "classify":
            head = {self.token_head: (hidden, len(self.labels))}
        body = self._embedding_shapes() | norm | self._stack_shapes()
        return body | with_biases(head) if self.labels else body

    def folded(self, params: Params) -> Params:
        """Lays a float table of positions out by rows, which XLA gathers several times faster."""
        name = f"{self.prefix}embeddings.position_embeddings.weight"
        if not isinstance(params[name], jax.Array):
            return params
        others = {key: w for key, w in params.items() if key != name}
        return others | {name + _BY_ROWS: params[name].T}

    def hidden_states(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        return self._stack(params, self._embed(params, ids, mask, segments), mask)

    def classify(self, params: Params, states: jax.Array) -> jax.Array:
        pooled = self._pooler_activation(linear(params, self._pooler, states[:, :1]))
        return linear(params, self._classifier, pooled)[:, 0]

    def _embed(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        tables = [
            params[name] if name in params else params[name + _BY_ROWS].T
            for name in self._embedding_shapes()
        ]
        first, *others = map(embed, tables, (ids, self._positions(ids, mask), segments))
        return layer_norm(
            params, f"{self.prefix}embeddings.LayerNorm", sum(others, first), self.epsilon
        )

    def _positions(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        return positions_of(ids)

    @property
    def _position_count(self) -> int:
        return self.context

    @property
    def _pooler(self) -> str:
        return f"{self.prefix}pooler.dense"

    def _embedding_shapes(self) -> Shapes:
        entries = {
            "word": self.vocabulary,
            "position": self._position_count,
            "token_type": self.segments,
        }
        return {
            f"{self.prefix}embeddings.{kind}_embeddings.weight": (self.hidden_size, count)
            for kind, count in entries.items()
            if count
        }


class DistilBert(Bert):
    base_prefix = "distilbert."
    names = ModuleNames(
        layers="transformer.layer",
        qkv=tuple(f"attention.{name}_lin" for name in "qkv"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    )
    _pooler, _pooler_activation = "pre_classifier", staticmethod(jax.nn.relu)

    @classmethod
    def read(cls, settings: Settings) -> Self:
        stack = read_stack(settings, "n_layers", "dim", "hidden_dim", "n_heads", "activation")
        return cls(**read_text_sizes(settings), **stack, epsilon=1e-12)


def read_text_sizes(settings: Settings) -> dict[str, Any]:
    settings.choice("position_embedding_type", ["absolute"], "absolute")
    if settings.get("is_decoder", bool, False):
        raise InputError(f"{CONFIG} has is_decoder = true. BERT runs only as an encoder.")
    return {
        "vocabulary": settings.size("vocab_size"),
        "context": settings.size("max_position_embeddings", 512),
    }
