"""The matmul against cuBLAS and attention against torch's SDPA, in microseconds, with the variants to tune by."""

from functools import partial
from unittest import mock

import torch
import triton.testing
from torch.nn.functional import scaled_dot_product_attention

from temper.kernels import AttentionMetadata, Heads, Span, gpu, pages_for
from temper.kernels.gpu import attend, products

HEADS = Heads(32, 8, 128)
MATMULS = [(rows, *matrix) for rows in (16, 256, 8192) for matrix in ((12_288, 4096), (4096, 12_288))]
DECODING = [(1, 32_768), (32, 8192), (256, 1024)]
TRAINED = 8192


def microseconds(work):
    return round(1000 * triton.testing.do_bench(work, warmup=10, rep=50, return_mode="median"), 1)


def _random(device, *shape):
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def matmul(device, rows, outputs, inputs):
    x, weight = _random(device, rows, inputs), _random(device, outputs, inputs)
    own = partial(gpu.linear, x, weight, outputs, None, None, torch.bfloat16)
    result = {"temper": microseconds(own), "cublas": microseconds(lambda: x @ weight.T)}
    for tiling in products.usable_tiles(device):
        with mock.patch.object(products, "_tiling", return_value=tiling):
            result[f"{tiling['ROWS']}x{tiling['COLUMNS']}"] = microseconds(own)
    return result


def _attention(device, heads, sequences, queries, length):
    """Temper's arguments, and SDPA's."""
    each = pages_for(length)
    spans = [Span(queries, length, range(n * each, (n + 1) * each)) for n in range(sequences)]
    cache, q = (
        _random(device, sequences * each, heads.page_size),
        _random(device, sequences * queries, heads.queries * heads.dim),
    )
    apart = [
        _random(device, sequences, *sizes, heads.dim) for sizes in [(heads.queries, queries), *[(heads.kv, length)] * 2]
    ]
    return (q, heads.shape, AttentionMetadata.of(spans, device), cache), apart


def decoding(device, sequences, length, heads=HEADS):
    inputs, apart = _attention(device, heads, sequences, 1, length)
    own = partial(gpu.attention, *inputs, None, None)
    result = {"temper": microseconds(own)}
    with mock.patch.object(attend, "_split", return_value=(1, 1)):
        result["unsplit"] = microseconds(own)
    result["sdpa"] = microseconds(partial(scaled_dot_product_attention, *apart, enable_gqa=True))
    return result | {"temper_gb_per_s": round(inputs[-1].nbytes / result["temper"] / 1000)}


def training(device, length, heads=HEADS):
    (q, shape, metadata, cache), apart = _attention(device, heads, 1, length, length)
    totals = torch.empty(length, heads.queries, device=device)
    forward = partial(gpu.attention, q, shape, metadata, cache, None, totals)
    entries = cache.view(-1, shape.entry_size)[:length]
    backward = partial(gpu.attention_backward, q, q, entries, shape, metadata, None, forward(), totals)
    result = {"forward": microseconds(forward), "backward": microseconds(backward)}
    sdpa = partial(
        scaled_dot_product_attention, *(one.requires_grad_() for one in apart), is_causal=True, enable_gqa=True
    )
    result["sdpa_forward"], out = microseconds(sdpa), sdpa()
    return result | {
        "sdpa_backward": microseconds(partial(torch.autograd.grad, out, apart, apart[0], retain_graph=True))
    }


def speed(device):
    yield f"attention over {TRAINED}", partial(training, device, TRAINED)
    for sizes in DECODING:
        yield "decoding {} x {}".format(*sizes), partial(decoding, device, *sizes)
    for sizes in MATMULS:
        yield "matmul {} x {} x {}".format(*sizes), partial(matmul, device, *sizes)
