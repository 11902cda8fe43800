"""How much of a device's memory the KV cache may take."""

from typing import NamedTuple

import torch

from temper import kernels
from temper.engine.base import DRAFT_STEPS, EngineConfig
from temper.machine import usable_cores
from temper.models.config import ModelConfig
from temper.parallel.config import Degrees

_GPU_OVERHEAD = 2 << 30
"""CUDA graphs, NCCL's buffers, the indexer's scores and fragmentation."""
_LOGIT_BYTES = 16
"""A logit, top-p's room for its id, and a draft's logit, which is held twice for a moment."""


class DeviceShare(NamedTuple):
    """What an engine's rank must leave to others."""

    ranks: int = 1
    """The job's engine ranks. Those on one node's CPUs share its memory."""
    gpu: float = 1
    """The share of its GPU that the rank may use."""
    reserved: int = 0
    """Bytes of that share which are needed later, such as for new weights as they arrive."""


WHOLE_DEVICE = DeviceShare()


def step_bytes(model: ModelConfig, config: EngineConfig, degrees: Degrees) -> int:
    """An estimate of what the largest step needs on a GPU, besides the weights and the KV cache."""
    drafts = 0 if model.mtp is None else DRAFT_STEPS if config.draft_steps is None else config.draft_steps
    sequences = min(config.max_sequences, config.step_tokens)
    row = degrees.tensor * 8 * (2 * model.hidden_size + model.intermediate_size)
    if experts := model.experts:  # At worst, the whole group's tokens choose this rank's experts.
        row += (
            degrees.expert * experts.num_experts_per_tok * (4 * model.hidden_size + 6 * experts.moe_intermediate_size)
        )
    logits = sequences * (1 + drafts) * model.vocab_size * _LOGIT_BYTES
    return _GPU_OVERHEAD + logits + (config.step_tokens + sequences * drafts) * row


def gpu_cache_bytes(left: int, step: int) -> int:
    """The part of the memory `left` after the weights that the cache takes. A step keeps at least a tenth."""
    return max(0, left - max(step, left // 10))


def cache_budget(device: torch.device, step: int, share: DeviceShare = WHOLE_DEVICE, least: int = 0) -> int:
    """The bytes that a KV cache may take, once the weights are loaded. It exceeds its share only to get `least`."""
    free = kernels.free_memory(device)
    if device.type == "cuda":  # A share of the whole GPU, since its other users may not have started yet.
        left = int(share.gpu * torch.cuda.mem_get_info(device)[1]) - torch.cuda.memory_allocated(device)
        sizes = free - share.reserved, min(free, left) - share.reserved
        # `step` is a worst case, which on a small GPU would leave no cache at all.
        whole, own = (max(size // 2, gpu_cache_bytes(size, step)) for size in sizes)
    else:  # Most of the host's memory is left to others.
        whole = free // 4
        own = whole // min(share.ranks, max(1, usable_cores() // kernels.threads()))
    return max(own, min(least, whole))
