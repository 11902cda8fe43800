"""Batch-invariant ops: a token's result depends on its own inputs alone, to the last bit.

Models, engine and trainer import the ops from here. `cpu` and `gpu` are the two back ends. For an op that has no
gradient, `on(tensor)` gives the back end of the tensor's device.
"""

# ruff: noqa: F401
# mypy: implicit-reexport

from temper.kernels.activations import glu, glu_apart, sigmoid
from temper.kernels.attend import attention, gate_heads, prepare_heads
from temper.kernels.backend import Recording, backend_for, on
from temper.kernels.copies import Download, upload
from temper.kernels.cpu.runtime import active_path, core, in_huge_pages, paths, set_threads, threads, use_path
from temper.kernels.delta import ConvFilter, DeltaWeights, delta_rule, gated_norm
from temper.kernels.delta_table import CHUNK, DeltaShape
from temper.kernels.devices import (
    CPU,
    DeviceName,
    find_device,
    free_memory,
    gpu_obstacle,
    kernels_name,
    own_stream,
    release_memory,
    settle,
    wanted_device,
)
from temper.kernels.entropy import dense_entropies
from temper.kernels.experts import check_routes, group_rows, grouped_linear, mix, route
from temper.kernels.grouped import Experts, LatentUp, MatrixStack
from temper.kernels.head import (
    LogitLoss,
    cap_slopes,
    head_loss,
    log_softmax,
    logits,
    restrict,
    row_chunks,
    token_logprobs,
)
from temper.kernels.hyper import hyper_gates, mix_streams
from temper.kernels.index_loss import ALL_ROWS, AttentionTarget, IndexerOutput, index_loss
from temper.kernels.layers import (
    add_rms_norm,
    branch_off,
    embed,
    layer_norm,
    linear,
    rms_norm,
    rope,
    take_rows,
    to_bf16,
)
from temper.kernels.metadata import (
    FULL_ATTENTION,
    PAGE_TOKENS,
    Activation,
    AttentionMetadata,
    AttentionShape,
    CacheGroup,
    CacheWrite,
    Grouping,
    HeadNorms,
    Heads,
    KeyGather,
    KeyPooling,
    QkvLayout,
    Rotation,
    Routing,
    Sinkhorn,
    Span,
    index_page_size,
    pages_for,
)
from temper.kernels.sparse import select_top_k, sparse_attention, store_rows
from temper.kernels.weights import Adapter, Buffer, Matrix, PackedForm, Role, RouterBias, Vector, Weight
