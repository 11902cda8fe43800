"""The C++ kernels as functions of tensors. They read raw memory, so every tensor is checked on the way in."""

from collections.abc import Sequence

import torch
from torch import Tensor, bfloat16, float32, int8, int32

from temper.kernels import deflate
from temper.kernels.cpu.extension import native
from temper.kernels.cpu.tape import launch, new_output
from temper.kernels.metadata import SCALE_BLOCK, Rotation

_STRIP = 16
_NORM_BLOCK_ROWS = 64
_NO_GAIN = torch.empty(0)


def address(tensor: Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor on the CPU, not {tensor.dtype} on {tensor.device}")
    return tensor.data_ptr()


def strided(rows: Tensor, dtype: torch.dtype) -> tuple[int, int]:
    """The address and row stride of a matrix that may be some columns of a wider one."""
    address(rows[:1], dtype)
    return rows.data_ptr(), rows.stride(0)


def _check_ids(ids: Tensor, rows: int) -> None:
    if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < rows:
        raise IndexError(f"a token id is outside 0 to {rows - 1}")


def new_packed(rows: int, columns: int, *count: int, device: torch.device, dtype: torch.dtype = bfloat16) -> Tensor:
    strip = _lines(columns, dtype), _STRIP, 4 // dtype.itemsize
    return torch.empty(*count, -(-rows // _STRIP), *strip, dtype=dtype, device=device)


def _lines(columns: int, dtype: torch.dtype) -> int:
    """A strip has a line of 64 bytes for two bf16 columns, or for four int8 ones and for each block's scales."""
    return -(-columns // 4) + -(-columns // SCALE_BLOCK) if dtype is int8 else -(-columns // 2)


def packed_address(packed: Tensor) -> tuple[int, bool]:
    """The address of a packed matrix, and whether it is int8."""
    return address(packed, int8 if packed.dtype is int8 else bfloat16), packed.dtype is int8


def pack(parts: Sequence[Tensor], packed: Tensor, *, transpose: bool = False) -> None:
    if len(parts) > 1 and (transpose or any(len(part) % _STRIP for part in parts)):
        parts = [torch.cat(list(parts))]
    strip = 0
    for part in parts:
        source = (part if part.dtype is bfloat16 else part.float()).contiguous()
        rows, columns = source.shape
        is_bf16 = source.dtype is bfloat16
        native.pack(address(source, source.dtype), is_bf16, rows, columns, transpose, *packed_address(packed[strip:]))
        strip += rows // _STRIP


def pack_new(matrix: Tensor, *, transpose: bool = False) -> Tensor:
    result = new_packed(*(matrix.T if transpose else matrix).shape, device=matrix.device)
    pack([matrix], result, transpose=transpose)
    return result


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a.bfloat16().contiguous(), pack_new(b, transpose=True), b.shape[1], None, None, float32)


def unpack_rows(packed: Tensor, shape: Sequence[int], ids: Tensor) -> Tensor:
    _check_ids(ids, shape[0])
    out = torch.empty(len(ids), shape[1])
    native.unpack_rows(*packed_address(packed), shape[1], address(ids, int32), len(ids), address(out, float32))
    return out


def linear(
    x: Tensor, packed: Tensor, width: int, bias: Tensor | None, residual: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, depth = x.shape
    if _lines(depth, packed.dtype) != packed.shape[1]:
        raise ValueError(f"rows of width {depth} do not fit this matrix")
    out = new_output(rows, width, dtype)
    inputs = address(x, bfloat16), rows, depth, packed.data_ptr(), packed.dtype is int8, width
    addends = address(bias, float32), address(residual, float32)
    launch(native.linear, *inputs, *addends, out.data_ptr(), dtype is bfloat16)
    return out


def input_grad(dy: Tensor, transposed: Tensor, width: int) -> Tensor:
    return linear(dy, transposed, width, None, None, bfloat16)


def weight_grad(dy: Tensor, x: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
    kernel = native.linear_weight_grad if accumulate else native.linear_weight_grad_from_zero
    kernel(address(dy, bfloat16), address(x, bfloat16), len(x), *out.shape, address(out, float32))


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = new_output(rows, width, bfloat16)
    launch(native.rms_norm, address(x, float32), rows, width, len(gain), address(gain, float32), eps, out.data_ptr())
    return out


def add_rms_norm(x: Tensor, residual: Tensor | None, gain: Tensor, scalar: Tensor | None, eps: float) -> Tensor:
    rows, width = x.shape
    out, inputs = new_output(rows, width, float32), [address(one, float32) for one in (x, residual, gain, scalar)]
    launch(native.add_rms_norm, *inputs, rows, width, eps, out.data_ptr())
    return out


def to_bf16(x: Tensor) -> Tensor:
    return rms_norm(x, _NO_GAIN, 1)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, weights = new_output(x.shape[0], x.shape[1], bfloat16), (address(gain, float32), address(bias, float32))
    launch(native.layer_norm, *strided(x, float32), *x.shape, *weights, eps, out.data_ptr())
    return out


def rms_norm_backward(dy: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    dx, gain_grads = torch.empty_like(x), torch.empty(-(-rows // _NORM_BLOCK_ROWS), width)
    inputs = address(dy, bfloat16), address(x, float32), rows, width, address(gain, float32), eps
    native.rms_norm_backward(*inputs, _NORM_BLOCK_ROWS, dx.data_ptr(), address(gain_grads, float32))
    return dx, gain_grads.sum(0)


def branch_off_backward(
    dy: Tensor, dstream: Tensor, x: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor | None, Tensor]:
    dx, dgain = rms_norm_backward(dy, x, gain, eps)
    return dx.add_(dstream), None, dgain


def rope(x: Tensor, cos_sin: Tensor, rotation: Rotation, direction: float) -> Tensor:
    out, angles = new_output(x.shape[0], x.shape[1], bfloat16), (address(cos_sin, float32), cos_sin.shape[1])
    launch(native.rope, address(x, bfloat16), *x.shape, *rotation, *angles, direction, out.data_ptr())
    return out


def log_softmax(
    logits: Tensor,
    temperatures: Tensor,
    tokens: Tensor,
    entropies: Tensor | None = None,
    normalizers: Tensor | None = None,
) -> Tensor:
    _check_ids(tokens, logits.shape[1])
    logprobs = torch.empty(len(logits))
    inputs = address(logits, float32), *logits.shape, address(temperatures, float32), address(tokens, int32)
    native.log_softmax(*inputs, address(logprobs, float32), address(entropies, float32))
    return logprobs


def log_softmax_backward(
    dy: Tensor, logits: Tensor, temperatures: Tensor, tokens: Tensor, normalizers: Tensor
) -> Tensor:
    """It needs no normalizers, since a row stays in the cache while it is summed again."""
    dlogits = torch.empty_like(logits, dtype=bfloat16)
    inputs = address(logits, float32), *logits.shape, address(temperatures, float32), address(tokens, int32)
    native.log_softmax_backward(address(dy, float32), *inputs, dlogits.data_ptr())
    return dlogits


def truncate(logits: Tensor, temperatures: Tensor, top_p: Tensor | None, top_k: Tensor | None) -> None:
    top_p = torch.ones(len(logits)) if top_p is None else top_p
    top_k = torch.zeros(len(logits), dtype=int32) if top_k is None else top_k
    limits = address(temperatures, float32), address(top_p, float32), address(top_k, int32)
    native.truncate(address(logits, float32), *logits.shape, *limits)


def pack_sets(logits: Tensor) -> Tensor:
    streams = torch.empty(len(logits), deflate.stream_words(logits.shape[1]), dtype=int32)
    codes = deflate.codes(logits.device).data_ptr()
    native.pack_sets(address(logits, float32), *logits.shape, codes, streams.data_ptr(), streams.shape[1])
    return streams


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    tokens = torch.empty(len(logits), dtype=int32)
    draws = address(temperatures, float32), address(uniforms, torch.float64)
    native.sample(address(logits, float32), *logits.shape, *draws, tokens.data_ptr())
    has_failed = tokens < 0
    return tokens.clamp_(min=0), log_softmax(logits, temperatures, tokens).masked_fill_(has_failed, torch.nan)


def sum_of_squares(tensors: Sequence[Tensor]) -> float:
    total = 0.0
    for x in tensors:
        total += native.sum_of_squares(address(x, float32), x.numel())
    return total


def adamw(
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
    scalars = torch.tensor([lr, *betas, eps, weight_decay, 1 - betas[0] ** step, 1 - betas[1] ** step, grad_scale])
    arrays = (address(array, float32) for array in (weight, grad, moments[0], moments[1]))
    native.adamw(*arrays, weight.numel(), address(scalars, float32))
