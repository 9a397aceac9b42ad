"""The interfaces of the two blocks of a decoder layer: the mixer and the feed-forward block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

from shardwright.api.slices import Share
from shardwright.api.spec import Precision
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.storage import F16, F32, ModuleWeights, TensorType, Weight
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer

# From GGUF's name for a module, or for one tensor, to the names that transformers may have for it within a layer.
SafetensorsNames = Mapping[str, tuple[str, ...]]
SMALLEST_STEP_TOKENS = 128  # among so many, a step's copies of a recurrent state are counted


class Sublayer(ABC):
    """One block of a decoder layer. Every kind is a frozen dataclass of its sizes and options."""

    safetensors_names: ClassVar[SafetensorsNames]
    is_present: ClassVar[bool] = True  # or else the layer has only its other block
    all_reduces: ClassVar[int] = 1  # that a tensor-parallel group makes for it

    @property
    def reads_token_ids(self) -> bool:
        """Whether it needs each token's id. Only the first shard has those, so its layer is always there."""
        return False

    @abstractmethod
    def check(self) -> None:
        """Raise ValueError if its sizes contradict each other."""

    @abstractmethod
    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        """Take its weights from a checkpoint, under the names that its graph knows them by."""

    @abstractmethod
    def working_values(self, hidden_size: int) -> int:
        """Return how many F32 values are alive at once for each token of a step."""

    @abstractmethod
    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        """Crop the slicer's weights to one rank's share, and return the narrower block that they make."""


class Mixer(Sublayer):
    """The block through which a token sees the tokens before it: attention, or a recurrence.

    What it keeps of those tokens is a KV cache, which grows with the context, or a recurrent state, which does not.
    """

    window: int | None = None  # how many tokens it sees, its own included, if not all
    kv_source_layer: int | None = None  # the earlier layer whose KV cache it uses, having none of its own

    @property
    def sparsity(self) -> Sparsity | None:
        """Its entries and its picks, if it is a kind of sparse attention."""
        return None

    @property
    def kv_cache_sizes(self) -> tuple[int, ...]:
        """The values that one token takes in each tensor of its own KV cache."""
        return ()

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The F32 values that one request takes in each tensor of its recurrent state."""
        return self.sparsity.state_sizes if self.sparsity else ()

    @property
    def draft_input_sizes(self) -> tuple[int, ...]:
        """The F32 values of one token in each input of its recurrence, which are kept until a draft is verified.

        A recurrent mixer that names none cannot take tokens back, so a model that has it gets no draft tokens.
        """
        return ()

    @property
    @abstractmethod
    def state_heads(self) -> int:
        """Into how many equal heads its KV cache or recurrent state divides, along its `split_axis`."""

    def cache_type(self, precision: Precision) -> TensorType:
        """Return the type of the values in its KV cache."""
        return F16

    def cache_bytes_per_token(self, precision: Precision) -> int:
        entries = self.sparsity.cache_bytes_per_token if self.sparsity else 0
        return self.cache_type(precision).size(sum(self.kv_cache_sizes)) + entries

    @property
    def state_bytes(self) -> int:
        return F32.size(sum(self.state_sizes))

    @abstractmethod
    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        """Return how a tensor-parallel group can split its heads. Its KV cache and its state go with them."""


class FeedForward(Sublayer):
    """The block that works on each token by itself: an MLP, a mixture of experts, or both."""

    @abstractmethod
    def split_axes(self, weights: ModuleWeights) -> list[SplitAxis]:
        """Return how a tensor-parallel group can split each intermediate size. That of routed experts comes last."""

    def idle_bytes(self, weights: ModuleWeights) -> dict[Precision, int] | None:
        """Return the size of the weights that one token does not read, if it has experts."""
        return None

    def routed_experts(self, weights: ModuleWeights) -> tuple[Weight, ...]:
        """Return the matrices and biases of its routed experts, which a GPU shard may keep in host RAM."""
        return ()
