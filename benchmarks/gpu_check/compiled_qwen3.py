"""An inexact peer from the parts that vLLM is made of: cuBLAS, FlashAttention, torch.compile and CUDA graphs.

It does less than an engine. Its sequences have one length and a contiguous cache, and a whole reply is one graph, so it
has no scheduler, no page table and no work on the host.
"""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from benchmarks.gpu_check.models import theirs

PREFILL_TOKENS = 4096
_fused = partial(torch.compile, dynamic=False)


def _norm(x, gain):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain).to(gain.dtype)


@_fused
def _add_and_norm(x, residual, gain):
    return _norm(total := x + residual, gain), total


@_fused
def _rotate_and_store(qkv, gains, cos_sin, entries):
    """Returns the queries, and writes keys and values. `gains` has a row for each head of the queries and the keys."""
    heads, (cos, sin) = qkv.unflatten(-1, (-1, gains.shape[1])), cos_sin[:, None].chunk(2, -1)
    normed = _norm(heads[:, :, : len(gains)], gains)
    swapped = normed.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    rotated, kv = (normed * cos + swapped * sin).to(qkv.dtype), entries.shape[3]
    entries.copy_(torch.stack([rotated[:, :, -kv:], heads[:, :, -kv:]], 2))
    return rotated[:, :, :-kv]


@_fused
def _glu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


@_fused
def _sample(logits, noise):
    """Tokens, and their log-probs."""
    logprobs = logits.float().log_softmax(-1)
    tokens = (logprobs - noise.log()).argmax(-1, keepdim=True)
    return tokens, logprobs.gather(-1, tokens)


class CompiledQwen3:
    @torch.no_grad()
    def __init__(self, net, longest):
        """Takes the weights of transformers' model."""
        config, self._net = net.config, net
        self._queries, self._kv, self._dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        cos, sin = net.model.rotary_emb(net.lm_head.weight[:1].float(), torch.arange(longest, device=net.device)[None])
        sin[..., : self._dim // 2] *= -1
        self._cos_sin, self._fused_weights = torch.cat([cos[0], sin[0]], -1), []
        for layer in net.model.layers:
            own, mlp = layer.self_attn, layer.mlp
            qkv = torch.cat([own.q_proj.weight, own.k_proj.weight, own.v_proj.weight])
            gains = torch.stack([own.q_norm.weight] * self._queries + [own.k_norm.weight] * self._kv)
            self._fused_weights.append((qkv, gains, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])))

    @classmethod
    def of(cls, model, device, longest):
        return cls(theirs(model, device, torch.bfloat16), longest)

    def new_cache(self, count, length):
        shape = len(self._fused_weights), count, length, 2, self._kv, self._dim
        return torch.randn(shape, dtype=self._net.dtype, device=self._net.device)

    @torch.no_grad()
    def logits(self, tokens, caches, start):
        """The logits after `tokens` [sequences, length], which are whole prompts or have length 1."""
        net, end = self._net.model, start + tokens.shape[1]
        x = net.embed_tokens(tokens)
        residual = torch.zeros_like(x)
        for layer, (qkv, gains, gate_up), cache in zip(net.layers, self._fused_weights, caches, strict=True):
            x, residual = _add_and_norm(x, residual, layer.input_layernorm.weight)
            queries = _rotate_and_store(linear(x, qkv), gains, self._cos_sin[start:end], cache[:, start:end])
            mixed = self._attend(queries, *cache[:, :end].unbind(2))
            x, residual = _add_and_norm(layer.self_attn.o_proj(mixed), residual, layer.post_attention_layernorm.weight)
            x = layer.mlp.down_proj(_glu(linear(x, gate_up)))
        last = (one[:, -1:].contiguous() for one in (x, residual))
        return self._net.lm_head(_add_and_norm(*last, net.norm.weight)[0][:, 0])

    def _attend(self, *heads):
        """cuDNN prefills faster, but would plan anew for each length of a decoding step."""
        is_prompt = heads[0].shape[1] > 1
        backends = [SDPBackend.CUDNN_ATTENTION] * is_prompt + [SDPBackend.FLASH_ATTENTION]
        with sdpa_kernel(backends, set_priority=True):
            heads = (one.transpose(1, 2) for one in heads)
            return scaled_dot_product_attention(*heads, is_causal=is_prompt, enable_gqa=True).transpose(1, 2).flatten(2)

    def generate(self, prompts, caches, cached, new):
        """`prompts` follow `cached` tokens that are in the cache. Returns each step's tokens and log-probs."""
        each, length = max(1, PREFILL_TOKENS // prompts.shape[1]), cached + prompts.shape[1]
        parts = zip(prompts.split(each), caches.split(each, 1), strict=True)
        logits, drawn = torch.cat([self.logits(tokens, own, cached) for tokens, own in parts]), []
        for step in range(new):
            if drawn:
                logits = self.logits(drawn[-1][0], caches, length + step - 1)
            drawn.append(_sample(logits, torch.empty_like(logits, dtype=torch.float32).exponential_()))
        return drawn

    def recorded(self, prompts, cached, new):
        """Returns a function that does `generate` from one graph."""
        caches, graph = self.new_cache(len(prompts), cached + prompts.shape[1] + new), torch.cuda.CUDAGraph()
        with torch._dynamo.config.patch(recompile_limit=64):
            self.generate(prompts, caches, cached, 2)
            with torch.cuda.graph(graph):
                drawn = self.generate(prompts, caches, cached, new)
        return lambda _: (graph.replay(), prompts, caches, drawn)
