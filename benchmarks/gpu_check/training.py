"""A training step of Temper's, and of transformers' under torch.compile."""

import torch

from benchmarks.gpu_check.models import ours, theirs
from temper.episode import Segment
from temper.kernels import Role
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.loss import sft_loss
from temper.train.optimizer import Optimizer, OptimizerConfig, param_groups
from temper.train.trainer import forward_backward


def own_step(model, device, rows):
    actor = Actor(ours(model, device, Role.TRAINED), TrainerConfig(micro_batch_tokens=2 * len(rows[0])), 1.0)
    optimizer = Optimizer("actor", param_groups(actor.model, 1e-6), OptimizerConfig())
    segments = [Segment(row, [at >= len(row) // 2 for at in range(len(row))]) for row in rows]

    def step(_):
        forward_backward(actor, actor.pack(segments), sft_loss)
        optimizer.step(1.0)

    return step


def peers_step(model, device, rows):
    """With fp32 masters under bf16 autocast, compiled layers and loss, the head on actions only, and fused AdamW."""
    peer, prompt = theirs(model, device, torch.float32).train(), len(rows[0]) // 2
    optimizer = torch.optim.AdamW(peer.parameters(), 1e-6, fused=True)
    for layer in peer.model.layers:
        # Linear attention is a loop in Python there, which takes minutes to compile.
        (layer.mlp if hasattr(layer, "linear_attn") else layer).compile()

    @torch.compile
    def loss_of(states, targets):
        return torch.nn.functional.cross_entropy(peer.lm_head(states).flatten(0, 1), targets.flatten())

    def step(_):
        for ids in torch.tensor(rows, device=device).split(2):
            with torch.autocast("cuda", torch.bfloat16):
                states = peer.model(ids, use_cache=False).last_hidden_state
                loss = loss_of(states[:, prompt - 1 : -1], ids[:, prompt:])
            (loss * len(ids) / len(rows)).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
