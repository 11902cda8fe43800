"""What a kind of device must provide. `cpu` and `gpu` are the two packages that do."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from temper.kernels import cpu
from temper.kernels.delta_table import DeltaInputs, DeltaShape, ScanTable
from temper.kernels.metadata import (
    Activation,
    AttentionMetadata,
    AttentionShape,
    CacheWrite,
    Grouping,
    HeadNorms,
    KeyPooling,
    QkvLayout,
    Rotation,
    Routing,
    Sinkhorn,
)


class Recording(Protocol):
    output: Tensor

    def play(self, inputs: Sequence[Tensor]) -> Tensor:
        """Runs the recorded kernels on new inputs. The result is valid until the next call."""


class GraphRecorder(Protocol):
    """Records a step once, so that it can be played without the Python between its kernels."""

    most_rows: int
    least_room: int
    """The least bound on a sequence's length to record with. Outgrowing it means recording again."""

    def padded(self, rows: int) -> int:
        """Returns the batch size of the recording that serves this many rows."""

    def record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Recording: ...


class KernelBackend(Protocol):
    """In a forward function, a row's result depends on that row's inputs alone, to the last bit."""

    COPIES_TRANSPOSES: bool
    """Whether it packs matrices in a layout of its own, and so again for the backward pass. Otherwise views serve."""
    HEAD_ROWS: int
    """The rows of logits that training holds at once."""
    KEPT_LOGIT_BYTES: int
    """The backward pass finds so much of a micro-batch's logits kept, and computes only the rest again."""
    SUMS_IN_PLACE: bool
    """Whether a matrix's gradient is added straight to its `.grad`, which saves a tensor and a pass over it."""

    def GraphRecorder(self, device: torch.device) -> GraphRecorder: ...

    def new_packed(
        self, rows: int, columns: int, *count: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> Tensor:
        """With an 8-bit type the matrix also holds its scales, and a product with it quantizes its inputs too."""

    def pack(self, parts: Sequence[Tensor], packed: Tensor, *, transpose: bool = False) -> None:
        """Round the matrix whose rows are `parts`, one under another, to bf16."""

    def eight_bit_dtype(self, device: torch.device) -> torch.dtype: ...

    def quantize(self, parts: Sequence[Tensor], packed: Tensor, scales: Tensor | None = None) -> None:
        """As `pack`, into 8 bits. The matrices of a stack take equal shares of the parts, or of a single part's rows.

        Only FP8 takes given `scales`, which are [rows, blocks].
        """

    def dequantized_transpose(self, packed: Tensor, rows: int, columns: int) -> Tensor:
        """An 8-bit matrix, or each of a stack, as the backward pass takes it."""

    def pack_new(self, matrix: Tensor) -> Tensor: ...

    def unpack_rows(self, packed: Tensor, shape: Sequence[int], ids: Tensor) -> Tensor: ...

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a @ b in fp32, from operands rounded to bf16."""

    def linear(
        self, x: Tensor, packed: Tensor, width: int, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """x @ the first `width` rows of the matrix, transposed, + bias + residual."""

    def input_grad(self, dy: Tensor, transposed: Tensor, width: int) -> Tensor: ...

    def weight_grad(self, dy: Tensor, x: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
        """Writes dy.T @ x into `out` in fp32, or adds it."""

    def group_rows(self, ids: Tensor | None, x: Tensor, matrices: int) -> Grouping:
        """Without `ids`, it is the rows of `x` that are grouped."""

    def grouped_linear(
        self,
        x: Tensor,
        grouping: Grouping,
        packed: Tensor,
        outputs: int,
        inputs: int,
        low: Tensor | None = None,
        up: Tensor | None = None,
        biases: Tensor | None = None,
    ) -> Tensor:
        """`low` has a row for each output. Its product with the same group's matrix of `up` is added unrounded."""

    def grouped_weight_grad(
        self, dy: Tensor, x: Tensor, grouping: Grouping, out: Tensor, *, accumulate: bool = False
    ) -> None:
        """Writes each matrix's gradient into `out`, a view of fp32 [matrices, outputs, inputs], or adds it."""

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        forced: Tensor | None,
        expert_scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def mix(self, outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor: ...

    def mix_backward(self, dy: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]: ...

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor: ...

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, gain: Tensor, scalar: Tensor | None, eps: float
    ) -> Tensor: ...

    def to_bf16(self, x: Tensor) -> Tensor: ...

    def rms_norm_backward(self, dy: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]: ...

    def branch_off_backward(
        self, dy: Tensor, dstream: Tensor, x: Tensor, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """`rms_norm_backward`, with `dstream` added to the gradient for `x`. Its rounding may follow that."""

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def glu(self, gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
        """Without `up`, `gate` is [gate | up]."""

    def glu_backward(self, dy: Tensor, gate_up: Tensor, activation: Activation) -> Tensor: ...

    def logistic(self, x: Tensor, steepness: float, height: float, floor: float, *, in_place: bool = False) -> Tensor:
        """height * sigmoid(steepness * x) + floor, in fp32."""

    def rope(self, x: Tensor, cos_sin: Tensor, rotation: Rotation, direction: float) -> Tensor:
        """A row is whole heads. Direction -1 is the backward pass."""

    def store_rows(self, rows: Tensor, metadata: AttentionMetadata, cache: Tensor) -> None:
        """Copy each token's row to its slot of `cache`."""

    def prepare_heads(
        self, projected: Tensor, layout: QkvLayout, norms: HeadNorms | None, cos_sin: Tensor, write: CacheWrite | None
    ) -> Tensor:
        """Returns [queries | keys | values] after their norms and RoPE. With `write`, it also does `store_kv`."""

    def prepare_heads_backward(
        self,
        dqueries: Tensor,
        dentries: Tensor,
        projected: Tensor | None,
        layout: QkvLayout,
        norms: HeadNorms | None,
        cos_sin: Tensor,
    ) -> tuple[Tensor, ...]:
        """The gradient for the projections, and then for any gains. Only the norms need `projected`."""

    def gate_heads(self, x: Tensor, projected: Tensor, layout: QkvLayout) -> Tensor: ...

    def gate_heads_backward(
        self, dy: Tensor, x: Tensor, projected: Tensor, layout: QkvLayout
    ) -> tuple[Tensor, Tensor]: ...

    def store_kv(self, entries: Tensor, shape: AttentionShape, metadata: AttentionMetadata, cache: Tensor) -> None:
        """Write each token's [keys | values] into `cache`, in the layout that `attention` reads."""

    def attention(
        self,
        queries: Tensor,
        shape: AttentionShape,
        metadata: AttentionMetadata,
        cache: Tensor,
        sinks: Tensor | None,
        log_totals: Tensor | None,
    ) -> Tensor:
        """Reads no page behind the window. Fills `log_totals` [rows, heads], if given, for its own backward pass."""

    def attention_backward(
        self,
        dy: Tensor,
        queries: Tensor,
        entries: Tensor,
        shape: AttentionShape,
        metadata: AttentionMetadata,
        sinks: Tensor | None,
        out: Tensor,
        log_totals: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradients for the queries, the entries and any sinks."""

    def select_top_k(
        self,
        queries: Tensor,
        keys: Tensor,
        weights: Tensor,
        metadata: AttentionMetadata,
        cache: Tensor,
        top_k: int,
        pooling: KeyPooling | None,
    ) -> Tensor:
        """Write `keys` into `cache`, then find each row's best positions by sum_h weight_h ReLU(query_h . key).

        Returns int32 [rows, top_k], ascending and filled up with -1. Ties go to the earlier position.
        With `pooling`, whole pools are chosen, and then the tokens of the open pool, for which a row has extra room.
        """

    def hyper_gates(self, logits: Tensor, base: Tensor, scale: Tensor, sinkhorn: Sinkhorn) -> tuple[Tensor, Tensor]:
        """Returns the weights for `mix_streams` that make a block's input, and those that take in its output."""

    def hyper_gates_backward(
        self, dread: Tensor, dwrite: Tensor, logits: Tensor, base: Tensor, scale: Tensor, sinkhorn: Sinkhorn
    ) -> Tensor:
        """The gradient for logits * scale + base."""

    def mix_streams(self, x: Tensor, update: Tensor | None, weights: Tensor | None, outputs: int, width: int) -> Tensor:
        """For each output, `weights` has one for each stream of `x` and then one for `update`. None gives the mean."""

    def mix_streams_backward(
        self, dy: Tensor, x: Tensor, update: Tensor | None, weights: Tensor, width: int
    ) -> tuple[Tensor, Tensor | None, Tensor]: ...

    def sparse_attention(
        self,
        queries: Tensor,
        shape: AttentionShape,
        metadata: AttentionMetadata,
        cache: Tensor,
        selection: Tensor | None,
        log_totals: Tensor | None,
    ) -> Tensor: ...

    def sparse_attention_backward(
        self,
        dy: Tensor,
        queries: Tensor,
        entries: Tensor,
        shape: AttentionShape,
        metadata: AttentionMetadata,
        selection: Tensor | None,
        out: Tensor,
        log_totals: Tensor,
    ) -> tuple[Tensor, Tensor]: ...

    def add_attention_mass(self, scores: Tensor, mask: Tensor, scale: float, share: float, mass: Tensor) -> None:
        """mass [rows, keys] += share * each head's softmax of `scores` [rows * heads, keys], which is overwritten."""

    def index_loss(
        self, dots: Tensor, weights: Tensor, mask: Tensor, target: Tensor, scale: float
    ) -> tuple[Tensor, ...]:
        """Each row's cross-entropy, and its gradients for `dots` [rows * heads, keys] and `weights` [rows, heads]."""

    def delta_rule(
        self, inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, states: Tensor, cache: Tensor | None
    ) -> Tensor:
        """The short convolution and the gated delta rule. It writes to `states`, and in the engine to `cache`."""

    def delta_rule_backward(
        self, dy: Tensor, inputs: DeltaInputs, shape: DeltaShape, table: ScanTable, states: Tensor
    ) -> DeltaInputs: ...

    def gated_norm(self, x: Tensor, gates: Tensor, gain: Tensor, eps: float, silu: bool) -> Tensor: ...

    def gated_norm_backward(
        self, dy: Tensor, x: Tensor, gates: Tensor, gain: Tensor, eps: float, silu: bool
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def log_softmax(
        self,
        logits: Tensor,
        temperatures: Tensor,
        tokens: Tensor,
        entropies: Tensor | None = None,
        normalizers: Tensor | None = None,
    ) -> Tensor:
        """log softmax(logits / temperature) at one token of each row. Fills `entropies` if given.

        It may leave in `normalizers` [rows, 2] what spares its backward pass a reading of the logits.
        """

    def log_softmax_backward(
        self, dy: Tensor, logits: Tensor, temperatures: Tensor, tokens: Tensor, normalizers: Tensor
    ) -> Tensor: ...

    def truncate(self, logits: Tensor, temperatures: Tensor, top_p: Tensor | None, top_k: Tensor | None) -> None:
        """Set the logits outside each row's top-k and top-p set to minus infinity. None cuts no row."""

    def pack_sets(self, logits: Tensor) -> Tensor:
        """int32 [rows, words]: a length in bytes, and then the row's finite logits as a `TopPSet` of that length."""

    def sample(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token at the quantile in `uniforms`, and its log-prob as `log_softmax` gives it.

        Where the logits are not finite, the token is still a valid id, and the log-prob is NaN.
        """

    def sum_of_squares(self, tensors: Sequence[Tensor]) -> float: ...

    def adamw(
        self,
        weight: Tensor,
        grad: Tensor,
        moments: Tensor,
        *,
        step: int,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        grad_scale: float,
    ) -> None:
        """Update `weight` and `moments` [2, ...] in place."""


def on(tensor: Tensor) -> KernelBackend:
    return _gpu() if tensor.is_cuda else cpu


def backend_for(device: torch.device) -> KernelBackend:
    return _gpu() if device.type == "cuda" else cpu


@cache
def _gpu() -> KernelBackend:
    from temper.kernels import gpu  # Only a machine with a GPU has Triton.

    return gpu
