"""The back end for NVIDIA GPUs, in Triton. `kernels.backend.KernelBackend` describes each function."""

# ruff: noqa: F401
# mypy: implicit-reexport

from temper.kernels.gpu.activations import glu, glu_backward, logistic
from temper.kernels.gpu.attend import attention, sparse_attention, store_kv, store_rows
from temper.kernels.gpu.attend_backward import attention_backward, sparse_attention_backward
from temper.kernels.gpu.attend_heads import gate_heads, gate_heads_backward, prepare_heads, prepare_heads_backward
from temper.kernels.gpu.delta import delta_rule, gated_norm, gated_norm_backward
from temper.kernels.gpu.delta_backward import delta_rule_backward
from temper.kernels.gpu.experts import group_rows, mix, mix_backward, route
from temper.kernels.gpu.graph import GraphRecorder
from temper.kernels.gpu.grouped import grouped_linear, grouped_weight_grad
from temper.kernels.gpu.hyper import hyper_gates, hyper_gates_backward, mix_streams, mix_streams_backward
from temper.kernels.gpu.indexer import add_attention_mass, index_loss, select_top_k
from temper.kernels.gpu.nucleus import truncate
from temper.kernels.gpu.optimizer import adamw, sum_of_squares
from temper.kernels.gpu.products import (
    input_grad,
    linear,
    matmul,
    new_packed,
    pack,
    pack_new,
    unpack_rows,
    weight_grad,
)
from temper.kernels.gpu.quantized import dequantized_transpose, eight_bit_dtype, quantize
from temper.kernels.gpu.rowwise import (
    add_rms_norm,
    branch_off_backward,
    layer_norm,
    rms_norm,
    rms_norm_backward,
    rope,
    to_bf16,
)
from temper.kernels.gpu.sets import pack_sets
from temper.kernels.gpu.softmax import log_softmax, log_softmax_backward, sample

COPIES_TRANSPOSES = False
HEAD_ROWS = 1024
KEPT_LOGIT_BYTES = 1280 << 20
SUMS_IN_PLACE = True
