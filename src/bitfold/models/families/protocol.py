"""What a model family must say about itself. All other code knows a family only through this.

A family is a frozen dataclass. An instance, a model's `config`, describes one network of the family
and runs it in plain float JAX. It is hashable, and keys compiled programs.
"""

import abc
import dataclasses
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import Params, Shapes, embed, linear, positions_of
from bitfold.models.metadata.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(abc.ABC):
    """What decoders and encoders have in common. Subclass one of its four kinds.

    Attributes:
      layers: The number of blocks.
      hidden_size: The features of a hidden state.
      family: The `model_type` in config.json. Loading fills it in.
      prefix: `base_prefix` if this checkpoint's tensors have it, else "". Loading fills it in.
      base_prefix: What transformers puts before the names of all tensors but the head's.
      requires_start_token: Texts get the start token even if the tokenizer adds none.
    """

    layers: int
    hidden_size: int
    family: str = ""
    prefix: str = ""
    base_prefix: ClassVar[str] = "model."
    requires_start_token: ClassVar[bool] = False
    _default_tokenizer: ClassVar[str] = ""

    @classmethod
    @abc.abstractmethod
    def read(cls, settings: Settings) -> Self:
        """Reads a config.json, and raises a ValueError if the model cannot be run.

        Loading warns of the keys that this did not ask `settings` for.
        """

    @abc.abstractmethod
    def shapes(self) -> Shapes:
        """Returns the shape of each tensor, by its name in the checkpoint.

        A matrix is `[inputs, outputs]`, an embedding table `[features, entries]`, and a
        convolution's kernel `[height, width, inputs, outputs]`.
        """

    @property
    def embeddings(self) -> tuple[str, ...]:
        """Names the tables that are looked up. The vocabulary's comes first."""
        return ()

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        """Names the matrices that have a column for each token."""
        return self.embeddings[:1]

    @property
    def float_matrices(self) -> tuple[str, ...]:
        """Names small matrices whose errors cost too much to pack them, such as routers."""
        return ()

    def arrange(self, tensors: Params) -> Params:
        """Turns the tensors of a float checkpoint into those of `shapes`, where names cannot.

        This is the place to stack experts, or to drop what does not run. It must copy nothing.
        """
        return tensors

    def is_transposed(self, name: str) -> bool:
        """Whether the checkpoint has this matrix or kernel outputs first, as PyTorch does."""
        return True

    def tensor_name(self, stored: str) -> str:
        """Returns the name that `shapes` has for a tensor of the checkpoint."""
        return stored

    def bind(self, tensors: Params) -> Self:
        """Returns a copy that has the names which this checkpoint gives its tensors."""
        has_prefix = any(name.startswith(self.base_prefix) for name in tensors)
        return dataclasses.replace(self, prefix=self.base_prefix if has_prefix else "")

    @classmethod
    def tokenizer_class(cls, named: str) -> str:
        """Returns the class of tokenizer that transformers uses if the folder names this one."""
        return named or cls._default_tokenizer


class Positions(NamedTuple):
    """Where the tokens that a block is given lie in their sequences.

    Attributes:
      ids: int32 `[B, T]`, counted from the start of each sequence.
      mask: bool `[B, T]`, false on the padding that may follow the end of a prompt.
      lengths: int32 `[B]`: of each sequence so far, or while a prompt is read, of all of it.
      shared: What the family's `precompute` made of those.
      inputs: This layer's part of the family's `layer_inputs`.
      source: In an encoder-decoder, what cross-attention reads, by `source.attend(q, scale)`.
    """

    ids: jax.Array
    mask: jax.Array
    lengths: jax.Array
    shared: Any = None
    inputs: Any = None
    source: Any = None

    @classmethod
    def of(cls, x: jax.Array) -> "Positions":
        """Returns those of whole sequences `[B, T, ...]`."""
        ids = positions_of(x)
        return cls(ids, jnp.ones(ids.shape, bool), ids[:, -1] + 1)


class Sublayer(NamedTuple):
    """The projections of a block's attention or MLP, as module names within the block."""

    inputs: tuple[str, ...]  # Those that read the hidden states.
    output: str  # The one whose result joins the residual stream.

    @property
    def projections(self) -> tuple[str, ...]:
        return *self.inputs, self.output


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderFamily(Family):
    """A language model: `embed`, a `block` for each layer, `final_norm`, and then the head.

    The hidden states `x` that pass between them are `[B, T, hidden_size]`. If layers hand on more,
    such as keys that later ones share, `x` is a pytree. For whole sequences, all its arrays must be
    floats `[B, T, ...]`.

    Attributes:
      vocabulary: The number of tokens.
      context: The most tokens in a sequence.
      tied: Whether the head is the embedding table.
      soft_cap: If set, logits become `soft_cap * tanh(logits / soft_cap)`.
      embedding: The name of the embedding table. Loading fills it in.
      head: The name of the head's matrix. Loading fills it in.
      layers_name: Block `i`'s tensors are named `<prefix><layers_name>.<i>.<rest>`.
      embedding_name: The embedding table's usual name, without the prefix.
      head_name: The head's usual name.
      sublayers: Optional. With them, tensor parallelism splits output projections by their inputs,
        and exports for vLLM keep a sublayer's input projections in one format.
      fits_float16: Whether its activations do. If not, exports ask to be loaded in float32.
    """

    vocabulary: int
    context: int
    tied: bool
    soft_cap: float | None = None
    embedding: str = ""
    head: str = ""
    layers_name: ClassVar[str] = "layers"
    embedding_name: ClassVar[str] = "embed_tokens.weight"
    head_name: ClassVar[str] = "lm_head.weight"
    sublayers: ClassVar[tuple[Sublayer, ...]] = ()
    fits_float16: ClassVar[bool] = True

    @abc.abstractmethod
    def body_shapes(self) -> Shapes:
        """As `shapes`, but without the prefix, the embedding table and the head."""

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> Any:
        """Returns the first hidden states, for ids and positions `[B, T]`."""
        return embed(params[self.embedding], ids)

    def layer_inputs(self, params: Params, ids: jax.Array, x: Any) -> list[Any]:
        """Returns each layer's `Positions.inputs`, given `embed`'s `x`.

        They are floats, which in a model without an encoder must be `[B, T, ...]`.
        """
        return [None] * self.layers

    @abc.abstractmethod
    def block(
        self, index: int, params: Params, x: Any, state: Any, positions: Positions
    ) -> tuple[Any, Any]:
        """Runs layer `index` on `x`, residuals and all, and returns the new `x` and `state`.

        `params` has the layer's own tensors, without the start of their names. `state` holds the
        earlier tokens. It is None, and stays None, when `x` holds whole sequences.
        """

    @abc.abstractmethod
    def final_norm(self, params: Params, x: Any) -> jax.Array:
        """Returns what the head multiplies, given the last block's hidden states."""

    @abc.abstractmethod
    def initial_state(self, index: int, capacity: int, dtype: str) -> Any:
        """Returns a layer's state before any token: a pytree of NumPy arrays `[1, ...]`.

        It needs room for `capacity` tokens. `dtype` is the user's choice for keys and values. A
        state of another kind, such as a recurrent one, must not change where `mask` is false.
        """

    def layer_kind(self, index: int) -> Hashable:
        """Layers of one kind are traced once, with the first one's index. By default all differ."""
        return index

    def precompute(self, index: int, positions: Positions) -> Any:
        """Returns the `Positions.shared` of a kind of layer, such as the angles of RoPE."""
        return None

    @property
    def rereads_after(self) -> tuple[int, ...]:
        """The sequence lengths past which the state is stale, and generation prefills again."""
        return ()

    @property
    def block_input_size(self) -> int:
        """The maximum number of floats per token in a block's `x` and `inputs`."""
        return self.hidden_size

    def layer_prefix(self, index: int) -> str:
        return f"{self.prefix}{self.layers_name}.{index}."

    def shapes(self) -> Shapes:
        body = {self.prefix + name: shape for name, shape in self.body_shapes().items()}
        table = self.hidden_size, self.vocabulary
        return {self.embedding: table} | body | {self.head: table}

    @property
    def embeddings(self) -> tuple[str, ...]:
        return (self.embedding,)

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        return self.embedding, self.head

    def bind(self, tensors: Params) -> Self:
        """Also ties the head to the embedding table, if transformers would."""
        config = super().bind(tensors)
        embedding, head = config.prefix + self.embedding_name, self.head_name
        if self.tied and (head not in tensors or are_equal(tensors.get(embedding), tensors[head])):
            head = embedding
        elif self.tied and embedding not in tensors:
            embedding = head
        return dataclasses.replace(config, embedding=embedding, head=head, tied=embedding == head)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderFamily(DecoderFamily):
    """A decoder whose blocks also attend to an encoded source, through `Positions.source`.

    Attributes:
      source_context: The most positions of an encoded source.
      source_features: 0 if a source is tokens. Otherwise a source is a `window` of frames of so
        many floats.
      source_stride: The frames for each position.
    """

    source_context: int
    source_features: int = 0
    source_stride: ClassVar[int] = 1

    @abc.abstractmethod
    def encode(self, params: Params, source: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Returns `[B, S, features]` for frames, or for ids whose `mask` is false on padding."""

    @abc.abstractmethod
    def source_keys(self, params: Params, encoded: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a layer's keys and values `[B, S, heads, H]`. `params` are those of `block`."""

    @property
    @abc.abstractmethod
    def source_heads(self) -> tuple[int, int]:
        """The number of those heads, and their size."""

    @property
    def window(self) -> tuple[int, int]:
        return self.source_context * self.source_stride, self.source_features


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderFamily(Family):
    # Empty without a classification head. Loading fills them in. A thousand are slow to hash.
    labels: tuple[str, ...] = dataclasses.field(default=(), hash=False)
    # The task of its head: "classify" for a whole input, or "tag" or "answer" for each token.
    task: str = "classify"

    def tensor_name(self, stored: str) -> str:
        # The oldest checkpoints have TensorFlow's names for a norm's weights.
        return stored.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def folded(self, params: Params) -> Params:
        """Returns what the network reads, after any steps that depend on the weights alone."""
        return params


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextEncoderFamily(EncoderFamily):
    """Maps tokens to hidden states, and with a classification head to logits.

    Loading fills in `labels`, and the pooling that a sentence-transformers folder asks for.

    Attributes:
      vocabulary: The number of tokens.
      context: The most tokens in a text.
      segments: The number of token types, or 0 if the model has none.
    """

    vocabulary: int
    context: int
    segments: int = 0
    pooling: tuple[str, ...] = ()
    normalized: bool = False
    unpooled_tokens: int = 0  # At the start of a text: those of a prompt that pooling leaves out.
    embedding_size: int | None = None  # The leading features that are kept, after normalizing.

    @abc.abstractmethod
    def hidden_states(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        """Returns `[B, T, hidden_size]` for inputs `[B, T]`. `mask` is false on padding."""

    def classify(self, params: Params, states: jax.Array) -> jax.Array:
        """Returns logits `[B, labels]` for hidden states. Only a model with `labels` needs it."""
        raise InputError(f"The {self.family} family has no classification head. Use a bare model.")

    def classify_tokens(self, params: Params, states: jax.Array) -> jax.Array:
        """Returns logits `[B, T, labels]`, for a model whose `task` is "tag" or "answer"."""
        return linear(params, self.token_head, states)

    @property
    def token_head(self) -> str:
        return "qa_outputs" if self.task == "answer" else "classifier"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageEncoderFamily(EncoderFamily):
    """Maps images to features, or with a classification head to logits. Loading fills in `labels`.

    Attributes:
      channels: Of an image.
      image: Its height and width, or None if any will do.
      image_processor: The kind that transformers assumes if the folder names none: "ViT", "DeiT",
        "Bit" or "ConvNext".
    """

    channels: int = 3
    image: tuple[int, int] | None = None
    image_processor: ClassVar[str] = "ViT"

    @abc.abstractmethod
    def forward(self, params: Params, pixels: jax.Array) -> jax.Array:
        """Maps `[B, height, width, channels]` to `[B, labels]`, or else to `[B, hidden_size]`."""


def are_equal(a: Any, b: Any) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape):
        return False
    return a.ndim == 2 and all(map(np.array_equal, a, b))  # By rows, to take little memory.
