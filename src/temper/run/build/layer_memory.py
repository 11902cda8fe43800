"""What each part of a layer takes in training, from that part's own shapes. tests/plan checks each against a trace."""

from dataclasses import dataclass
from typing import NamedTuple

from temper.kernels import Matrix
from temper.kernels.delta_table import CHECKPOINT_TOKENS, CHUNK
from temper.models.attention import Attention, GroupedQueryAttention, MLAAttention
from temper.models.base import weights_of
from temper.models.hyper import HyperConnection
from temper.models.layer import DecoderLayer
from temper.models.linear_attention import KimiDeltaAttention, LinearAttention
from temper.models.mlp import MLP, GatedMLP, MoE, ParallelMoE
from temper.models.residual import Residual, SandwichResidual
from temper.parallel.config import Degrees

EXPERT_IMBALANCE = 1.5
"""Under expert parallelism, the busiest rank is taken to get this many times its share of a layer's tokens."""
_MIX_ELEMENTS, _WAVE_ROWS, _SPARSE_SUMS = 1 << 24, 4608, 8


class Half(NamedTuple):
    """The bytes that half of a layer takes for one token."""

    kept: int
    """From the forward pass until the backward pass."""
    working: int
    """Besides that, during the backward pass."""
    scratch: int = 0
    """Besides both, in a kernel that takes only `scratch_tokens` at a time."""
    scratch_tokens: int = 0


@dataclass(frozen=True)
class LayerMemory:
    """With `frozen`, only adapters on dense matrices train, so the grouped matmuls do not keep their inputs."""

    width: int
    degrees: Degrees
    gpu: bool = True
    frozen: bool = False

    @property
    def sequence(self) -> int:
        """The ranks that divide a sequence."""
        return self.degrees.context * self.degrees.tensor

    def halves(self, layer: DecoderLayer) -> tuple[Half, Half]:
        """The token mixer and the MLP, each with its residual connection."""
        first = (
            self._linear(mixer)
            if isinstance(mixer := layer.self_attn, LinearAttention)
            else self._attention(layer.attention)
        )
        second = self._dense(layer.mlp) if isinstance(layer.mlp, MLP) else self._experts(layer.mlp)
        if third := layer.per_layer_input:
            second = second._replace(kept=second.kept + 6 * self.width + 4 * third.gate.shape[0])
        return self._inside(layer.attn_residual, first), self._inside(layer.mlp_residual, second)

    def cpu_scratch(self, layer: DecoderLayer) -> int:
        """On a CPU, attention sums its keys' gradients in several parts, whose memory stays taken after the pass."""
        if self.gpu or not isinstance(mixer := layer.self_attn, Attention):
            return 0
        if isinstance(mixer, GroupedQueryAttention) and not mixer.is_sparse:
            return 8 * mixer.shape.queries * mixer.shape.dim * self.sequence
        return 4 * -(-_SPARSE_SUMS // mixer.shape.kv) * mixer.shape.entry_size * self.sequence

    def _inside(self, residual: Residual, half: Half) -> Half:
        """A norm keeps its input in fp32."""
        row, kept, working = 4 * self.width, half.kept, half.working
        if isinstance(residual, HyperConnection):
            streams = residual.sinkhorn.streams
            kept, working = kept + (streams + 1) * row, max(working + (streams - 1) * row, (3 * streams - 1) * row)
        return half._replace(kept=kept + row * (1 + isinstance(residual, SandwichResidual)), working=working)

    def _attention(self, mixer: Attention) -> Half:
        shape, sequence = mixer.shape, self.sequence
        queries, entry, output = shape.queries * shape.dim, shape.entry_size, shape.queries * shape.value_dim
        kept = 2 * output + 4 * shape.queries + 2 * entry * sequence * (sequence > 1)
        # Every key has a gradient, which a GPU has in fp32 and in bf16 at once.
        working = 2 * (output + queries) + (6 if self.gpu else 4) * entry * sequence
        if isinstance(mixer, MLAAttention):
            unabsorbed, latent = mixer.q_b_proj.shape
            kept += 2 * (queries + entry + mixer.o_proj.shape[1]) + 4 * (entry + latent * mixer.has_q_latent)
            kept += 0 if self.frozen else 2 * unabsorbed
        elif isinstance(mixer, GroupedQueryAttention):
            kept += 2 * (mixer.layout.width + mixer.qkv_proj.shape[0] * mixer.qk_norm + output * mixer.layout.gated)
            working += 6 * (mixer.qk_norm and not self.gpu) * queries
        return Half(kept, max(working, self._gathered_inputs(mixer.o_proj)))

    def _linear(self, mixer: LinearAttention) -> Half:
        """Ranks that divide a sequence each run some of the heads over all of its tokens."""
        shape, sequence = mixer.shape, self.sequence
        matrices = [weight for weight in weights_of(mixer) if type(weight) is Matrix and weight is not mixer.o_proj]
        projected, values = sum(matrix.shape[0] for matrix in matrices), shape.channels[2]
        share = -(-shape.key_heads // sequence) / shape.key_heads
        own = sum(shape.channels) + shape.decays + shape.value_heads
        inputs = round(2 * own * share * sequence)
        states = round(4 * shape.state_size / CHECKPOINT_TOKENS * share * sequence)
        kept = 2 * projected + 4 * values + states + inputs * (sequence > 1)
        working = inputs + states
        if isinstance(mixer, KimiDeltaAttention):  # Its gates have a matrix of their own, so each part is freed alone.
            kept, working = kept - 2 * own * (sequence > 1), working - 4 * values
        working = max(working, self._gathered_inputs(mixer.o_proj))
        # On a GPU, each chunk of a wave has its state and that state's gradient in bf16, and a few rows for a token.
        wave = 4 * shape.state_size / CHUNK + 2 * sum(shape.channels) + 7 * shape.decays
        wave += shape.value_heads * (4 * shape.key_dim + 4 * shape.value_dim + 6 * CHUNK)
        return Half(kept, working, round(wave * share * sequence) * self.gpu, _WAVE_ROWS // sequence)

    def _dense(self, mlp: MLP) -> Half:
        inner = mlp.down_proj.shape[1]
        kept = 4 * inner + 2 * self.width * isinstance(mlp, GatedMLP)
        return Half(kept, max(6 * inner, self._gathered_inputs(mlp.down_proj, remade=True)))

    def _experts(self, moe: MoE | ParallelMoE) -> Half:
        width, inner, active = self.width, moe.experts.down_proj.shape[1], moe.routing.active
        is_divided = self.degrees.expert > 1
        rows = round(active * EXPERT_IMBALANCE) if is_divided else active
        inputs = 0 if self.frozen else 2 * width * (rows if is_divided else 1) + 2 * inner * rows
        kept = inputs + 4 * inner * rows + 2 * width * active + 4 * moe.experts.count
        if isinstance(moe, ParallelMoE):  # Each of its two outputs has a norm.
            kept += self._dense(moe.dense).kept + 8 * width
        elif moe.shared:
            kept += self._dense(moe.shared).kept
        mixing = 0 if self.gpu else 8 * width * active
        working = 2 * width * (active + rows * is_divided)
        if moe.experts.down_bias:  # Its gradient is summed in fp32, once the experts' outputs are freed.
            working = max(working, (6 * width + 2 * inner) * rows - 2 * width * active)
        return Half(kept, working, mixing, _MIX_ELEMENTS // (width * active))

    def _gathered_inputs(self, matrix: Matrix, *, remade: bool = False) -> int:
        """Under tensor parallelism, a projection's input and its gradient have the rows of the whole group."""
        return (
            (4 if self.frozen and not remade else 6) * matrix.shape[1] * self.degrees.tensor * (self.degrees.tensor > 1)
        )
