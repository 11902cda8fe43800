"""Grouped-query attention and multi-head latent attention (MLA), each over all tokens or over an indexer's top k."""

from typing import NamedTuple

from torch import Tensor

from temper import kernels
from temper.kernels import PAGE_TOKENS, AttentionMetadata, AttentionShape, LatentUp, Matrix, QkvLayout, Rotation, Vector
from temper.kernels.metadata import CacheGroup, CacheWrite
from temper.models.base import fused_linear
from temper.models.config import ModelConfig
from temper.models.indexer import Indexer
from temper.models.mixer import LayerInputs, Shared, TokenMixer
from temper.models.norm import norm_gain


class Projections(NamedTuple):
    """The queries, keys and values of some tokens, after RoPE, and the inputs of the layer's indexer."""

    q: Tensor
    kv: Tensor
    """What the KV cache keeps of each token."""
    hidden_states: Tensor
    """The normed input of attention, from which an indexer makes its keys."""
    q_source: Tensor
    """The states from which an indexer makes its queries: MLA's query latent, or else `hidden_states`."""
    gates: Tensor | None = None
    """In gated attention, the projections before their norms. Each head's gate follows its query there."""
    is_stored: bool = False
    """Whether `kv` has been written to the cache."""


class Attention(TokenMixer):
    """Attention runs in three steps, `project`, `attend` and `output`, so that indexers and MTP can come between."""

    shape: AttentionShape

    def __init__(self, config: ModelConfig, prefix: str, layer_id: int, v_head_dim: int) -> None:
        super().__init__()
        rows, columns = {"o_proj": config.hidden_size}, config.num_attention_heads * v_head_dim
        self.o_proj, self.o_bias = fused_linear(prefix, rows, columns, config.output_bias)
        self.indexer = Indexer(config, f"{prefix}.indexer") if config.has_indexer(layer_id) else None

    @property
    def page_size(self) -> int:
        return PAGE_TOKENS * self.shape.entry_size

    def forward(self, hidden_states: Tensor, shared: Shared, inputs: LayerInputs) -> tuple[Tensor, Shared]:
        projected = self.project(hidden_states, inputs.cos_sin)
        if inputs.runs_indexer:
            shared = shared._replace(topk_indices=self.run_indexer(projected, inputs))
        return self.attend(projected, shared.topk_indices, inputs.metadata, inputs.cache.kv), shared

    def project(self, hidden_states: Tensor, cos_sin: Tensor) -> Projections:
        raise NotImplementedError

    def run_indexer(self, projected: Projections, inputs: LayerInputs) -> Tensor:
        assert self.indexer is not None
        topk_indices: Tensor = self.indexer(
            projected.hidden_states, projected.q_source, inputs.cos_sin, inputs.metadata, inputs.cache.index_keys
        )
        return topk_indices

    def attend(
        self, projected: Projections, topk_indices: Tensor | None, metadata: AttentionMetadata, kv_cache: Tensor
    ) -> Tensor:
        """Writes the new keys and values into the cache, and attends to `topk_indices`, or else to all tokens."""
        return kernels.sparse_attention(projected.q, projected.kv, self.shape, metadata, kv_cache, topk_indices)

    def output(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        return kernels.linear(mixed, self.o_proj, self.o_bias, residual, fp32=True)


class GroupedQueryAttention(Attention):
    def __init__(self, config: ModelConfig, prefix: str, layer_id: int) -> None:
        n_heads, n_kv_heads, dim = self.heads = config.heads
        super().__init__(config, prefix, layer_id, dim)
        form, self.kind, self.is_sparse = config.attention, config.kind(layer_id), config.is_sparse(layer_id)
        scale, window = form.scale or config.heads.shape.scale, config.window(layer_id) or 0
        self.shape = config.heads.shape._replace(scale=scale, window=window)
        self.cache_group = CacheGroup(window or None)
        self.reuses_kv, self.lends_kv = config.kv_source(layer_id) != layer_id, config.lends_kv(layer_id)
        own_kv, k_eq_v = 0 if self.reuses_kv else n_kv_heads, form.k_eq_v and self.kind == "full"
        self.layout = QkvLayout(n_heads, own_kv, dim, form.gated, k_eq_v, form.value_norm)
        self.qk_norm, self.eps = config.qk_norm, config.rms_norm_eps
        counts = {"q_proj": n_heads * (1 + form.gated), "k_proj": own_kv, "v_proj": 0 if k_eq_v else own_kv}
        rows, by_head = {name: count * dim for name, count in counts.items() if count}, [dim] * sum(counts.values())
        self.qkv_proj, self.qkv_bias = fused_linear(prefix, rows, config.hidden_size, config.qkv_bias, by_head)
        if config.qk_norm:
            self.q_norm = norm_gain(config, f"{prefix}.q_norm", dim)
            self.k_norm = norm_gain(config, f"{prefix}.k_norm", dim) if own_kv else None
        self.sinks = Vector({f"{prefix}.sinks": n_heads}) if form.sinks else None

    @property
    def page_size(self) -> int:
        return 0 if self.reuses_kv else super().page_size if self.is_sparse else self.heads.page_size

    def forward(self, hidden_states: Tensor, shared: Shared, inputs: LayerInputs) -> tuple[Tensor, Shared]:
        if self.is_sparse:
            return super().forward(hidden_states, shared, inputs)
        metadata, kv_cache = inputs.metadata.of_group(self.cache_group), inputs.cache.kv
        write = None if self.reuses_kv or metadata.key_gather else CacheWrite(metadata, kv_cache)
        projected = self.project(hidden_states, inputs.cos_sin, write)
        if self.lends_kv:
            shared = shared._replace(kv={**shared.kv, self.kind: (projected.kv, kv_cache)})
        if self.reuses_kv:  # They are written again, since in training other layers have used that cache.
            kv, kv_cache = shared.kv[self.kind]
            projected = projected._replace(kv=kv)
        return self.attend(projected, None, inputs.metadata, kv_cache), shared

    def project(self, hidden_states: Tensor, cos_sin: Tensor, write: CacheWrite | None = None) -> Projections:
        qkv = kernels.linear(hidden_states, self.qkv_proj, self.qkv_bias)
        gains = (self.q_norm, self.k_norm or self.q_norm) if self.qk_norm else None
        q, kv = kernels.prepare_heads(qkv, self.layout, gains, self.eps, cos_sin, write)
        return Projections(q, kv, hidden_states, hidden_states, qkv if self.layout.gated else None, write is not None)

    def attend(
        self, projected: Projections, topk_indices: Tensor | None, metadata: AttentionMetadata, kv_cache: Tensor
    ) -> Tensor:
        if self.is_sparse:
            mixed = super().attend(projected, topk_indices, metadata, kv_cache)
        else:
            where = metadata.of_group(self.cache_group), kv_cache
            mixed = kernels.attention(*projected[:2], self.shape, *where, self.sinks, stored=projected.is_stored)
        return mixed if projected.gates is None else kernels.gate_heads(mixed, projected.gates, self.layout)


class MLAAttention(Attention):
    """MLA in its absorbed form. The cache holds [latent | rotary key] for a token, which all heads share."""

    def __init__(self, config: ModelConfig, prefix: str, layer_id: int) -> None:
        assert config.latent is not None
        mla, n_heads, width, biased = config.latent, config.num_attention_heads, config.hidden_size, config.qkv_bias
        super().__init__(config, prefix, layer_id, mla.v_head_dim)
        rank, kv_size = mla.kv_lora_rank, mla.kv_lora_rank + mla.qk_rope_head_dim
        self.eps, self.qk_head_dim = mla.latent_norm_eps, mla.qk_nope_head_dim + mla.qk_rope_head_dim
        self.shape = AttentionShape(n_heads, 1, kv_size, rank, True, self.qk_head_dim**-0.5 * config.rope.latent_gain)
        rotates, interleaved = mla.qk_rope_head_dim and mla.rope_layout != "none", mla.rope_layout == "interleaved"
        self.rotation = Rotation(n_heads, kv_size, rank, interleaved) if rotates else None
        self.has_q_latent = mla.q_lora_rank is not None
        if mla.q_lora_rank is not None:
            self.q_a_proj, self.q_a_bias = fused_linear(prefix, {"q_a_proj": mla.q_lora_rank}, width, biased)
            self.q_a_layernorm = Vector({f"{prefix}.q_a_layernorm.weight": mla.q_lora_rank})
        by_head, name = [self.qk_head_dim] * n_heads, "q_b_proj" if self.has_q_latent else "q_proj"
        self.q_b_proj = Matrix({f"{prefix}.{name}.weight": sum(by_head)}, mla.q_lora_rank or width, maps=by_head)
        self.kv_a_proj, self.kv_a_bias = fused_linear(prefix, {"kv_a_proj_with_mqa": kv_size}, width, biased)
        self.kv_a_layernorm = Vector({f"{prefix}.kv_a_layernorm.weight": rank})
        self.kv_b_proj = LatentUp(f"{prefix}.kv_b_proj.weight", n_heads, mla.qk_nope_head_dim, mla.v_head_dim, rank)

    def project(self, hidden_states: Tensor, cos_sin: Tensor) -> Projections:
        shape, q_source = self.shape, hidden_states
        if self.has_q_latent:
            q_source = kernels.linear(hidden_states, self.q_a_proj, self.q_a_bias, fp32=True)
            q_source = kernels.rms_norm(q_source, self.q_a_layernorm, self.eps)
        q = kernels.linear(q_source, self.q_b_proj).view(-1, self.qk_head_dim)
        q = kernels.grouped_linear(q, self.kv_b_proj.keys).view(len(hidden_states), shape.queries * shape.dim)
        kv = kernels.linear(hidden_states, self.kv_a_proj, self.kv_a_bias, fp32=True)
        kv = kernels.rms_norm(kv, self.kv_a_layernorm, self.eps)
        if self.rotation:
            q, kv = kernels.rope(q, cos_sin, self.rotation), kernels.rope(kv, cos_sin, self.rotation._replace(heads=1))
        return Projections(q, kv, hidden_states, q_source)

    def output(self, mixed: Tensor, residual: Tensor | None) -> Tensor:
        values = kernels.grouped_linear(mixed.view(-1, self.shape.value_dim), self.kv_b_proj.values)
        return super().output(values.view(len(mixed), self.o_proj.shape[1]), residual)
