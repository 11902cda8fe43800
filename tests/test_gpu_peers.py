"""The peers of `make gpu-check` do the whole work. Here they run on the CPU, and are not compiled."""

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.compiled_qwen3 import CompiledQwen3
from tests.support.models import CPU

TINY = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TINY |= {"vocab_size": 30, "num_hidden_layers": 2, "initializer_range": 0.3}


@torch.no_grad()
def test_the_compiled_peer_samples_with_the_log_probs_of_transformers(monkeypatch):
    monkeypatch.setattr("benchmarks.gpu_check.compiled_qwen3.PREFILL_TOKENS", 10)
    torch.manual_seed(0)
    net, prompts = models.theirs(models.Model(models.QWEN3_1_7B | TINY), CPU, torch.float32), torch.randint(30, (3, 5))
    for name, parameter in net.named_parameters():
        parameter += ("norm" in name) * 0.3 * torch.randn_like(parameter)
    peer = CompiledQwen3(net, 9)
    with torch.compiler.set_stance("force_eager"):
        drawn = peer.generate(prompts, peer.new_cache(3, 9), 0, 4)
    tokens, logprobs = (torch.cat(part, 1) for part in zip(*drawn, strict=True))
    expected = net(torch.cat([prompts, tokens], 1)).logits[:, 4:-1].log_softmax(-1).gather(-1, tokens[..., None])
    assert (logprobs - expected[..., 0]).abs().max() < 1e-4
