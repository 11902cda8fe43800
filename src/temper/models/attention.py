"""Grouped-query and multi-head latent attention, each over all tokens or over selected ones."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from temper import kernels
from temper.kernels import PAGE_TOKENS, Gathered, LatentUp, Layout, Matrix, Rotation, Vector
from temper.models.config import ModelConfig
from temper.models.indexer import Indexer
from temper.models.module import projection


class Projected(NamedTuple):
    """A layer's view of some rows, ready to attend."""

    queries: Tensor
    entries: Tensor
    """What the cache keeps of each row."""
    normed: Tensor
    query_source: Tensor
    """With `normed`, what an indexer reads."""
    joined: Tensor | None = None
    """[queries | entries], if they lie that way."""


class Attention(nn.Module):
    shape: Gathered

    def __init__(self, config: ModelConfig, number: int, value_dim: int) -> None:
        super().__init__()
        self.prefix, self.eps, width = f"model.layers.{number}.self_attn", config.rms_norm_eps, config.hidden_size
        self.norm = Vector({f"model.layers.{number}.input_layernorm.weight": width})
        mixed = config.num_attention_heads * value_dim
        self.output, self.output_bias = projection(self.prefix, {"o_proj": width}, mixed, config.output_bias)
        self.indexer = Indexer(config, self.prefix) if config.has_indexer(number) else None

    @property
    def page_size(self) -> int:
        return PAGE_TOKENS * self.shape.entry_size

    def project(self, x: Tensor, cos_sin: Tensor) -> Projected:
        raise NotImplementedError

    def mix(self, view: Projected, selection: Tensor | None, layout: Layout, cache: Tensor) -> Tensor:
        return kernels.sparse_attention(view.queries, view.entries, self.shape, layout, cache, selection)

    def add_to(self, x: Tensor, mixed: Tensor) -> Tensor:
        return kernels.linear(mixed, self.output, self.output_bias, residual=x)


class GroupedAttention(Attention):
    def __init__(self, config: ModelConfig, number: int) -> None:
        queries, kv, dim = config.heads
        super().__init__(config, number, dim)
        self.heads, self.qk_norm, self.is_sparse = config.heads, config.qk_norm, config.is_sparse(number)
        self.shape, self.rotation = config.heads.gathered, Rotation(queries + kv, dim)
        widths, by_head = {"q_proj": queries * dim, "k_proj": kv * dim, "v_proj": kv * dim}, [dim] * (queries + 2 * kv)
        self.qkv, self.qkv_bias = projection(self.prefix, widths, config.hidden_size, config.qkv_bias, by_head)
        if config.qk_norm:
            self.query_norm = Vector({f"{self.prefix}.q_norm.weight": dim})
            self.key_norm = Vector({f"{self.prefix}.k_norm.weight": dim})

    @property
    def page_size(self) -> int:
        return super().page_size if self.is_sparse else self.heads.page_size

    def project(self, x: Tensor, cos_sin: Tensor) -> Projected:
        normed = kernels.rms_norm(x, self.norm, self.eps)
        qkv = kernels.linear(normed, self.qkv, self.qkv_bias)
        if self.qk_norm:
            qkv = kernels.qk_norm(qkv, self.heads, self.query_norm, self.key_norm, self.eps)
        qkv, split = kernels.rope(qkv, cos_sin, self.rotation), self.heads.queries * self.heads.dim
        return Projected(qkv[:, :split], qkv[:, split:], normed, normed, qkv)

    def mix(self, view: Projected, selection: Tensor | None, layout: Layout, cache: Tensor) -> Tensor:
        if self.is_sparse:
            return super().mix(view, selection, layout, cache)
        qkv = torch.cat([view.queries, view.entries], 1) if view.joined is None else view.joined
        return kernels.attention(qkv, self.heads, layout, cache)


class LatentAttention(Attention):
    """MLA. A token's entry is [latent | rotary key], for all heads; no head's own key or value is ever made."""

    def __init__(self, config: ModelConfig, number: int) -> None:
        assert config.latent is not None
        sizes, heads, width = config.latent, config.num_attention_heads, config.hidden_size
        super().__init__(config, number, sizes.v_head_dim)
        prefix, latent, rotary = self.prefix, sizes.kv_lora_rank, sizes.qk_rope_head_dim
        self.latent_eps, self.query_dim = sizes.latent_norm_eps, sizes.qk_nope_head_dim + rotary
        self.shape = Gathered(heads, 1, latent + rotary, latent, True, self.query_dim**-0.5 * config.rope.latent_gain)
        self.query_down, self.query_bias = projection(prefix, {"q_a_proj": sizes.q_lora_rank}, width, config.qkv_bias)
        self.query_norm = Vector({f"{prefix}.q_a_layernorm.weight": sizes.q_lora_rank})
        by_head = [self.query_dim] * heads
        self.query_up = Matrix({f"{prefix}.q_b_proj.weight": sum(by_head)}, sizes.q_lora_rank, maps=by_head)
        self.down, self.down_bias = projection(prefix, {"kv_a_proj_with_mqa": latent + rotary}, width, config.qkv_bias)
        self.latent_norm = Vector({f"{prefix}.kv_a_layernorm.weight": latent})
        self.up = LatentUp(f"{prefix}.kv_b_proj.weight", heads, sizes.qk_nope_head_dim, sizes.v_head_dim, latent)

    def project(self, x: Tensor, cos_sin: Tensor) -> Projected:
        shape, normed = self.shape, kernels.rms_norm(x, self.norm, self.eps)
        source = kernels.linear(normed, self.query_down, self.query_bias, fp32=True)
        source = kernels.rms_norm(source, self.query_norm, self.latent_eps)
        by_head = kernels.linear(source, self.query_up).view(-1, self.query_dim)
        queries = kernels.grouped_linear(by_head, self.up.keys).view(len(x), shape.queries * shape.dim)
        entries = kernels.linear(normed, self.down, self.down_bias, fp32=True)
        entries = kernels.rms_norm(entries, self.latent_norm, self.latent_eps)
        queries = kernels.rope(queries, cos_sin, Rotation(shape.queries, shape.dim, shape.value_dim, interleaved=True))
        entries = kernels.rope(entries, cos_sin, Rotation(1, shape.dim, shape.value_dim, interleaved=True))
        return Projected(queries, entries, normed, source)

    def add_to(self, x: Tensor, mixed: Tensor) -> Tensor:
        values = kernels.grouped_linear(mixed.view(-1, self.shape.value_dim), self.up.values)
        return super().add_to(x, values.view(len(x), self.output.shape[1]))
