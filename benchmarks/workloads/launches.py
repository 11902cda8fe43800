"""Counts what the GPU back end asks of a device: Triton's launches, torch's ops, and waits for a result.

The models have their published numbers of layers and experts, but are narrow. No Triton kernel runs.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from workloads.published import GLM_5_2, QWEN3_1_7B, QWEN3_30B_A3B

from temper import kernels
from temper.episode import Segment
from temper.kernels import FULL_ATTENTION, Role, Span, backend, gpu
from temper.models.cache import PoolSize, new_caches
from temper.models.decoder import LanguageModel
from temper.models.families import parse_config
from temper.models.interfaces import TokenBatch
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.loss import sft_loss
from temper.train.trainer import forward_backward

NARROW = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
LATENT = dict.fromkeys(["q_lora_rank", "kv_lora_rank", "index_head_dim"], 16) | {"index_n_heads": 2, "index_topk": 16}
LATENT |= dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8)
MODELS = {
    "Qwen3-1.7B": QWEN3_1_7B | NARROW | HEADS,
    "Qwen3-30B-A3B": QWEN3_30B_A3B | NARROW | HEADS | {"moe_intermediate_size": 8},
    "GLM-5.2": GLM_5_2 | NARROW | HEADS | LATENT | {"moe_intermediate_size": 8},
}
SEQUENCES, CONTEXT = 32, 4096
_FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "unsafe_split"}
_WAITS = {"_local_scalar_dense", "bincount", "nonzero"}
_TO_FP32 = {
    torch.ops.aten.mm.dtype: torch.ops.aten.mm.default,
    torch.ops.aten.addmm.dtype_out: torch.ops.aten.addmm.out,
}
"""Products from bf16 to fp32, which only cuBLAS has."""


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter(triton=0, torch=0, waits=0)

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        if op in _TO_FP32:
            op, args = _TO_FP32[op], [one.float() for one in args if isinstance(one, torch.Tensor)]
        out, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if "empty" in name:
            out.zero_()
        self.counts["waits"] += name in _WAITS
        self.counts["torch"] += not (op.is_view or name in _FREE or name == "_local_scalar_dense")
        return out

    def launch(self, kernel, grid, *arguments, **_):
        self.counts["triton"] += all(grid)
        if kernel.fn.__name__ == "_route":  # Every expert gets a token.
            with _disable_current_modes():
                logits, routes = arguments[0], arguments[4]
                routes.view(-1).copy_(torch.arange(routes.numel()) % logits.shape[1])


@contextmanager
def _on_the_gpu_back_end(counting):
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{gpu.__name__}.") and hasattr(module, "launch"):
                stack.enter_context(patch.object(module, "launch", counting.launch))
        stack.enter_context(patch.object(backend, "cpu", gpu))
        stack.enter_context(patch("torch.cuda.get_device_capability", lambda _: (9, 0)))
        yield


def count(shape):
    """Decoding is the layers and the LM head. Training is a micro-batch's two passes, with the weights' packing."""
    with _on_the_gpu_back_end(counting := _Counting()):
        model = LanguageModel(parse_config(shape, "the benchmark")).allocate(Role.TRAINED, kernels.CPU)
        actor = Actor(model, TrainerConfig(), 1.0)
        caches = new_caches(model.layers, {FULL_ATTENTION: PoolSize(1)}, kernels.CPU)
        spans = [Span(1, CONTEXT, [0] * kernels.pages_for(CONTEXT))] * SEQUENCES
        batch = TokenBatch.of([0] * SEQUENCES, spans, None, kernels.CPU)
        for master in model.parameters():
            master.detach().zero_()

        def train():
            forward_backward(actor, actor.pack([Segment([0] * 40, [False] + [True] * 39)]), sft_loss)

        @torch.no_grad()
        def decode():
            kernels.logits(model.final_norm(model(batch, caches)), model.lm_head)

        def counted(step):
            counting.counts = Counter(triton=0, torch=0, waits=0)
            with counting:
                step()
            return dict(counting.counts)

        training = counted(train)  # The masters have just changed, as after an update.
        counted(decode)
        return {"decode_step": counted(decode), "training_step": training}


def by_model():
    return {name: count(shape) for name, shape in MODELS.items()}
