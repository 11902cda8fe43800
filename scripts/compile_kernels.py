"""Compiles every Triton kernel for some GPUs, without one: python scripts/compile_kernels.py 80 90 100

Shapes are those of published models. Each line of JSON is a kernel in one form: how many binaries the forward pass got
for batches of different sizes, what the binary takes, and its tensor-core instructions.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from temper.kernels import (
    Activation,
    AttentionMetadata,
    AttentionShape,
    CacheWrite,
    Grouping,
    HeadNorms,
    Heads,
    KeyPooling,
    QkvLayout,
    Rotation,
    Routing,
    Sinkhorn,
    Span,
    gpu,
    pages_for,
)
from temper.kernels.delta_table import DeltaInputs, DeltaShape, ScanTable

SINKHORN = Sinkhorn(4, 39, 1e-6)

META = torch.device("meta")
bf16, fp32, int32 = (partial(torch.empty, dtype=t, device=META) for t in (torch.bfloat16, torch.float32, torch.int32))
HEADS, LATENT = Heads(16, 8, 128), AttentionShape(64, 1, 576, 512, True, 0.06)
GATED = QkvLayout(8, 2, 256, gated=True)
DENSE = {
    "attention": (HEADS.shape, None),
    "gpt-oss's heads": (Heads(64, 8, 64).shape._replace(window=128), fp32(64)),
    "a window and sinks": (Heads(32, 16, 256).shape._replace(window=1024), fp32(32)),
    "Gemma 4's wide heads": (Heads(32, 4, 512).shape, None),
    "latent attention": (LATENT, None),
}
MATMULS = [(rows, width) for rows in (1, 32, 64, 256) for width in (2048, 4096, 12_288)] + [(512, 4096), (2048, 4104)]
"""Rows and outputs, which between them get every tile."""


def layout_of(rows, sequences, cached=0):
    length = cached + rows // sequences
    return AttentionMetadata.of([Span(rows // sequences, length, range(pages_for(length)))] * sequences, META)


def grouping_of(rows, matrices):
    return Grouping(None, int32(rows), int32(matrices + 1))


def delta_call(rows, sequences, dim, *, trains, per_channel=True):
    """The trainer is a rank with some of the heads, whose inputs are columns of one matrix."""
    shape, each = (
        DeltaShape(*[3 if trains else 64] * 2, dim, dim, 4, per_channel, -5.0 * per_channel),
        rows // sequences,
    )
    spans, widths = (
        [Span(each, each, range(pages_for(each)), states={})] * sequences,
        [sum(shape.channels), shape.decays, shape.value_heads],
    )
    activations = bf16(rows, sum(widths)).split(widths, 1) if trains else (bf16(rows, width) for width in widths)
    inputs = DeltaInputs(*activations, fp32(4, widths[0]), fp32(widths[2]), fp32(widths[1]))
    table = ScanTable.of_training(spans, META) if trains else ScanTable.of_engine(AttentionMetadata.of(spans, META))
    return inputs, shape, table, fp32(9, shape.state_size)


def forward(rows, sequences, delta_dim, vocab, *, trains):
    """Each call under a name. The trainer asks for more results than the engine, and replays routes."""
    metadata, qkv, logits = layout_of(rows, sequences, 0 if trains else 8192), bf16(rows, 4096), fp32(rows, vocab)
    gain, x, totals, routing = (
        fp32(128),
        fp32(rows, 2048),
        fp32(rows, 64) if trains else None,
        Routing(8, 1, 1, True, 2.5),
    )
    both, forced, unaligned = fp32(rows, 160), int32(rows, 8) if trains else None, fp32(rows + 1)[int(trains) :][:rows]
    yield "rms_norm", partial(gpu.rms_norm, x, fp32(2048), 1e-6)
    yield "layer_norm", partial(gpu.layer_norm, both[:, :128], gain, gain, 1e-6)
    heads = qkv, QkvLayout(*HEADS), HeadNorms(gain, gain, 1e-6), fp32(rows, 128)
    write = None if trains else CacheWrite(metadata, bf16(9, HEADS.page_size))
    yield "prepare_heads", partial(gpu.prepare_heads, *heads, write)
    yield "gate", partial(gpu.gate_heads, bf16(rows, 2048), bf16(rows, 5120), GATED)
    yield "add_rms_norm", partial(gpu.add_rms_norm, x, x, fp32(2048), fp32(1), 1e-6)
    yield "glu", partial(gpu.glu, bf16(rows, 12_288), None, Activation())
    yield "soft_cap", partial(gpu.logistic, logits, 1 / 15, 60.0, -30.0, in_place=True)
    yield "rope", partial(gpu.rope, bf16(rows, 64 * 576), fp32(rows, 64), Rotation(64, 576, 512, True), 1)
    yield "store_kv", partial(gpu.store_kv, qkv[:, 2048:], HEADS.shape, metadata, bf16(9, HEADS.page_size))
    for name, (shape, sinks) in DENSE.items():
        queries, cache = bf16(rows, shape.queries * shape.dim), bf16(9, 16 * shape.entry_size)
        yield name, partial(gpu.attention, queries, shape, metadata, cache, sinks, totals)
    queries, cache = bf16(rows, 64 * 576), bf16(9, 16 * 576)
    yield "sparse", partial(gpu.sparse_attention, queries, LATENT, metadata, cache, int32(rows, 2048), totals)
    select = partial(gpu.select_top_k, qkv, bf16(rows, 128), both[:, 128:], metadata)
    yield "indexer", partial(select, bf16(9, 16 * 128), 2048, None)
    yield "pooled indexer", partial(select, bf16(9, 36 * 128), 2048, KeyPooling(bf16(rows, 128), fp32(4, 128)))
    yield "hyper_gates", partial(gpu.hyper_gates, fp32(rows, 24), fp32(24), fp32(3), SINKHORN)
    yield "mix_streams", partial(gpu.mix_streams, fp32(rows, 4 * 4096), fp32(rows, 4096), fp32(rows, 20), 4, 4096)
    pages = None if trains else bf16(9, 4096)
    yield "delta_rule", partial(gpu.delta_rule, *delta_call(rows, sequences, delta_dim, trains=trains), pages)
    by_head = delta_call(rows, sequences, delta_dim, trains=trains, per_channel=False)
    yield "delta_rule, a decay for each head", partial(gpu.delta_rule, *by_head, pages)
    yield "gated_norm", partial(gpu.gated_norm, bf16(rows, 2048), qkv[:, :2048], gain, 1e-6, True)
    yield "route", partial(gpu.route, fp32(rows, 256), fp32(256), routing, forced, fp32(256))
    yield "mix", partial(gpu.mix, bf16(8 * rows, 6144), fp32(rows, 8), fp32(rows, 6144))
    yield "log_softmax", partial(gpu.log_softmax, logits, unaligned, int32(rows), fp32(rows) if trains else None)
    yield "top_p", partial(gpu.truncate, logits, unaligned, unaligned, None)
    yield "top_k", partial(gpu.truncate, logits, unaligned, None, int32(rows))
    yield "pack_sets", partial(gpu.pack_sets, logits)
    yield "sample", partial(gpu.sample, logits, unaligned, fp32(rows).double())


def others(delta_dim, vocab, rows=2048):
    metadata, x, mixed = layout_of(rows, 2), bf16(rows, 2048), bf16(rows, 64 * 512)
    for count, width in MATMULS:
        linear, name = partial(gpu.linear, x[:count], bf16(width, 2048), width), f"linear, {count} x {width}"
        yield name, partial(linear, fp32(width), None, torch.bfloat16)
        yield f"{name}, with a residual", partial(linear, None, fp32(count, width), torch.float32)
    yield "sort by expert", partial(gpu.group_rows, int32(rows, 8), x, 256)
    yield "sort by head", partial(gpu.group_rows, None, x, 64)
    for tokens in (32, 8192):
        inputs, grouping = bf16(tokens, 6144), grouping_of(8 * tokens, 256)
        experts = partial(gpu.grouped_linear, inputs, grouping, bf16(256, 4096, 6144), 4096, 6144)
        yield f"experts, {tokens} tokens", experts
        update = bf16(8 * tokens, 16), bf16(256, 4096, 16), fp32(256 * 4096)
        yield f"adapted experts, {tokens} tokens", partial(experts, *update)
    for outputs in (4096, 16):
        grads = bf16(8 * tokens, outputs), inputs, grouping, fp32(256, outputs, 6144)
        yield f"experts' weight_grad, {outputs} outputs", partial(gpu.grouped_weight_grad, *grads)
        yield (
            f"experts' weight_grad, {outputs} outputs, added",
            partial(gpu.grouped_weight_grad, *grads, accumulate=True),
        )
    yield "mix_backward", partial(gpu.mix_backward, fp32(rows, 6144), bf16(8 * rows, 6144), fp32(rows, 8))
    by_head = bf16(64 * rows, 256), grouping_of(64 * rows, 64)
    yield "heads_backward", partial(gpu.grouped_linear, *by_head, bf16(64, 256, 512).mT, 512, 256)
    yield "norm_backward", partial(gpu.branch_off_backward, x, *[fp32(rows, 2048)] * 2, fp32(2048), 1e-6)
    heads = bf16(rows, 4096), QkvLayout(*HEADS), HeadNorms(fp32(128), fp32(128), 1e-6), fp32(rows, 128)
    yield "prepare_heads_backward", partial(gpu.prepare_heads_backward, x, x, *heads)
    yield (
        "glu_backward",
        partial(gpu.glu_backward, bf16(rows, 6144), bf16(rows, 12_288), Activation(1.7, 0.1, 7.0, 1.0)),
    )
    for name, (shape, sinks) in DENSE.items():
        q, entries = bf16(rows, shape.queries * shape.dim), bf16(rows, shape.entry_size)
        dy, totals = bf16(rows, shape.queries * shape.value_dim), fp32(rows, shape.queries)
        yield f"{name}, backward", partial(gpu.attention_backward, dy, q, entries, shape, metadata, sinks, dy, totals)
    shared = x, x, bf16(rows - 1, 2048), HEADS.shape, metadata, None, x, fp32(rows, 16)
    yield "attention with a shared prefix, backward", partial(gpu.attention_backward, *shared)
    latent = mixed, bf16(rows, 64 * 576), bf16(rows, 576), LATENT, metadata
    yield "sparse_backward", partial(gpu.sparse_attention_backward, *latent, int32(rows, 2048), mixed, fp32(rows, 64))
    gates, streams = (fp32(rows, 4), fp32(rows, 20), fp32(rows, 24)), fp32(rows, 4 * 4096)
    yield "hyper_gates_backward", partial(gpu.hyper_gates_backward, *gates, fp32(24), fp32(3), SINKHORN)
    yield "mix_streams_backward", partial(gpu.mix_streams_backward, streams, streams, None, fp32(rows, 16), 4096)
    yield "mean of streams", partial(gpu.mix_streams, streams, None, None, 1, 4096)
    yield (
        "delta_backward",
        partial(gpu.delta_rule_backward, bf16(rows, 3 * delta_dim), *delta_call(rows, 2, delta_dim, trains=True)),
    )
    by_head = bf16(rows, 3 * delta_dim), *delta_call(rows, 2, delta_dim, trains=True, per_channel=False)
    yield "delta_backward, a decay for each head", partial(gpu.delta_rule_backward, *by_head)
    yield "gated_norm_backward", partial(gpu.gated_norm_backward, x, x, x, fp32(128), 1e-6, True)
    yield (
        "head_backward",
        partial(gpu.log_softmax_backward, fp32(rows), fp32(rows, vocab), fp32(rows), int32(rows), fp32(rows, 2)),
    )
    rates = {"step": 1, "lr": 1e-6, "betas": (0.9, 0.98), "eps": 1e-8, "weight_decay": 0, "grad_scale": 1}
    yield "adamw", partial(gpu.adamw, fp32(2048), fp32(2048), fp32(2, 2048), **rates)


def eight_bits(dtype):
    matrix, stack = (gpu.new_packed(4096, 2048, *count, device=META, dtype=dtype) for count in ((), (64,)))
    for rows in (32, 8192):
        x, update = bf16(rows, 2048), (bf16(8 * rows, 16), bf16(64, 4096, 16), fp32(64 * 4096))
        yield f"8-bit linear, {rows} rows", partial(gpu.linear, x, matrix, 4096, None, fp32(rows, 4096), torch.float32)
        experts = partial(gpu.grouped_linear, x, grouping_of(8 * rows, 64), stack, 4096, 2048)
        yield f"8-bit adapted experts, {rows} tokens", partial(experts, *update)
    for rows, width in MATMULS:
        own = gpu.new_packed(width, 2048, device=META, dtype=dtype)
        linear = partial(gpu.linear, bf16(rows, 2048), own, width, None, None, torch.bfloat16)
        yield f"8-bit linear, {rows} x {width}", linear
    yield "8-bit weights on stored scales", partial(gpu.quantize, [fp32(4096, 2048)], matrix, fp32(4096, 16))
    yield "8-bit weights for the backward pass", partial(gpu.dequantized_transpose, stack, 4096, 2048)


def launches(capability, *widths):
    """For each call and kernel, a function that compiles each form that Triton tells apart."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        mock.Mock(get_current_device=lambda: capability, get_current_target=lambda: target)
    )
    forms, run = defaultdict(dict), triton.JITFunction.run
    batches = [forward(*sizes, *widths, trains=sizes[0] > 32) for sizes in ((1, 1), (32, 16), (999, 3))]
    batches += others(*widths), eight_bits(torch.float8_e4m3fn if capability >= 90 else torch.int8)
    for name, call in (one for batch in batches for one in batch):

        def note(kernel, *arguments, name=name, **options):
            build = partial(run, kernel, *arguments, **options | {"warmup": True})
            with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", return_value=True) as asked:
                build()
            forms[name, kernel.fn.__name__][asked.call_args.kwargs["key"]] = build

        with (
            mock.patch.object(triton.JITFunction, "run", note),
            mock.patch("torch.cuda.device", contextlib.nullcontext),
            mock.patch("torch.cuda.get_device_capability", lambda _: divmod(capability, 10)),
            mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(multi_processor_count=132)),
        ):
            call()
    return forms


def describe(binary):
    """A spilled register lies on the stack."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\.[\w.:]+", binary.asm["ptx"])
    sizes = {"shared_bytes": binary.metadata.shared, "registers": registers, "spilled_bytes": stack}
    return sizes | {"instructions": sorted(set(instructions))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="+")
    parser.add_argument("--only", default="", help="A regular expression for the names of calls and kernels.")
    parser.add_argument("--once", action="store_true", help="Compile each kernel once, small and not optimised.")
    options = parser.parse_args()
    if options.once:
        os.environ |= dict.fromkeys(["DISABLE_PTXAS_OPT", "TRITON_DISABLE_LINE_INFO"], "1")
    widths = (16, 500) if options.once else (128, 151_936)  # Of a linear layer's head, and of the vocabulary.
    for capability in options.capabilities:
        compiled = set()
        for (name, kernel), builds in launches(capability, *widths).items():
            if re.search(options.only, f"{name} {kernel}"):
                for build in builds.values():
                    row = {"sm": capability, "call": name, "kernel": kernel, "binaries": len(builds)}
                    if not options.once:
                        sides = ("QUERIES", "KEYS") if "QUERIES" in build.keywords else ("ROWS", "COLUMNS")
                        row |= describe(build()) | {"tile": [build.keywords.get(side) for side in sides]}
                    elif kernel not in compiled:
                        compiled.add(kernel)
                        row["cubin_bytes"] = len(build(num_stages=1).asm["cubin"])
                    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
