"""The back end for CPUs, in C++. `kernels.backend.KernelBackend` describes each function."""

# ruff: noqa: F401
# mypy: implicit-reexport

from temper.kernels.cpu.activations import glu, glu_backward, logistic
from temper.kernels.cpu.attend import (
    attention,
    attention_backward,
    gate_heads,
    gate_heads_backward,
    prepare_heads,
    prepare_heads_backward,
    store_kv,
)
from temper.kernels.cpu.delta import delta_rule, delta_rule_backward, gated_norm, gated_norm_backward
from temper.kernels.cpu.dense import (
    adamw,
    add_rms_norm,
    branch_off_backward,
    input_grad,
    layer_norm,
    linear,
    log_softmax,
    log_softmax_backward,
    matmul,
    new_packed,
    pack,
    pack_new,
    pack_sets,
    rms_norm,
    rms_norm_backward,
    rope,
    sample,
    sum_of_squares,
    to_bf16,
    truncate,
    unpack_rows,
    weight_grad,
)
from temper.kernels.cpu.experts import group_rows, grouped_linear, grouped_weight_grad, mix, mix_backward, route
from temper.kernels.cpu.hyper import hyper_gates, hyper_gates_backward, mix_streams, mix_streams_backward
from temper.kernels.cpu.quantized import dequantized_transpose, eight_bit_dtype, quantize
from temper.kernels.cpu.sparse import (
    add_attention_mass,
    index_loss,
    select_top_k,
    sparse_attention,
    sparse_attention_backward,
    store_rows,
)
from temper.kernels.cpu.tape import GraphRecorder

COPIES_TRANSPOSES = True
HEAD_ROWS = 160
KEPT_LOGIT_BYTES = 256 << 20
SUMS_IN_PLACE = False
