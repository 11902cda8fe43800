"""The model definition, for every family. Engine and trainer both run exactly this."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from temper import kernels
from temper.kernels import AttentionMetadata, LogitLoss, Matrix
from temper.models.base import Model
from temper.models.cache import LayerCache, scratch_caches
from temper.models.config import ModelConfig
from temper.models.interfaces import CausalLM, TokenBatch
from temper.models.layer import DecoderLayer
from temper.models.mixer import LayerInputs, Shared
from temper.models.norm import RMSNorm
from temper.models.part_configs import FULL, SHARED
from temper.models.per_layer import PerLayerEmbeddings
from temper.models.precision import set_precision
from temper.models.rope import RotaryEmbedding
from temper.token_sets import TopPSet


class Embedded(NamedTuple):
    """All that the layers read of a token's id and position, in a row for each token. Unused parts have no columns."""

    x: Tensor
    """The residual stream that enters the first layer."""
    cos_sin: Tensor
    sliding_cos_sin: Tensor
    """For sliding layers that have a RoPE of their own."""
    per_layer: Tensor
    """The embeddings for each layer in turn."""


class Backbone(Model):
    """The embedding and the first `depth` layers. A language model has all the layers, and a critic has fewer."""

    def __init__(self, config: ModelConfig, depth: int) -> None:
        super().__init__()
        self.config = config
        self.pattern = (config.pattern or SHARED * depth)[:depth]
        """The Full layers run their indexers. A job may change the pattern. With no Full layer, attention is dense."""
        self.rotary_emb = RotaryEmbedding(config.rope, config.rotary_dim)
        sliding = config.of_kind("sliding")
        has_own_rope = (sliding.rope, sliding.rotary_dim) != (config.rope, config.rotary_dim)
        self.sliding_rotary_emb = RotaryEmbedding(sliding.rope, sliding.rotary_dim) if has_own_rope else None
        self.embed_tokens = Matrix({"model.embed_tokens.weight": config.vocab_size}, config.hidden_size, maps=())
        self.per_layer_embeddings = PerLayerEmbeddings(config) if config.per_layer_size else None
        self.layers = cast(Sequence[DecoderLayer], nn.ModuleList(DecoderLayer(config, n) for n in range(depth)))
        set_precision(self.weights(), config, head=self.embed_tokens if config.tie_word_embeddings else None)

    def forward(
        self,
        batch: TokenBatch,
        caches: Sequence[LayerCache] | None = None,
        routes: Tensor | None = None,
        *,
        recompute: bool = False,
    ) -> Tensor:
        """Returns the fp32 residual stream at `batch.outputs`. Without `caches`, the batch holds whole sequences.

        `routes` replays experts: [tokens, the active experts of each layer in turn], or -1 for the router's choice.
        `recompute` turns on activation checkpointing for each layer.
        """
        embedded = self.embed(batch)
        inputs = self.layer_inputs(embedded, batch.metadata, caches, batch.outputs, routes)
        return self.forward_layers(embedded.x, inputs, recompute=recompute)

    def embed(self, batch: TokenBatch) -> Embedded:
        """This is not recorded in a graph, so it may call torch."""
        where = batch.metadata.positions, batch.metadata.max_seq_len
        x, cos_sin = kernels.embed(batch.tokens, self.embed_tokens), self.rotary_emb(*where)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        unused = cos_sin[:, :0]
        sliding_cos_sin = self.sliding_rotary_emb(*where) if self.sliding_rotary_emb else unused
        per_layer = self.per_layer_embeddings(batch.tokens, x) if self.per_layer_embeddings else unused
        if hyper := self.config.hyper:  # Each stream starts as the embedding.
            x = kernels.mix_streams(x, None, None, hyper.hc_mult, self.config.hidden_size)
        return Embedded(x, cos_sin, sliding_cos_sin, per_layer)

    def layer_inputs(
        self,
        embedded: Embedded,
        metadata: AttentionMetadata,
        caches: Sequence[LayerCache] | None = None,
        outputs: Tensor | None = None,
        routes: Tensor | None = None,
    ) -> list[LayerInputs]:
        caches = caches or scratch_caches(self.layers, len(metadata.pages), self.device)
        own_rope = {"sliding": embedded.sliding_cos_sin} if self.sliding_rotary_emb else {}
        inputs = [
            LayerInputs(own_rope.get(layer.kind, embedded.cos_sin), metadata, cache, role == FULL)
            for layer, cache, role in zip(self.layers, caches, self.pattern, strict=True)
        ]
        if size := self.config.per_layer_size:  # A critic has fewer layers than embeddings.
            embeddings = torch.split(embedded.per_layer, size, 1)
            inputs = [each._replace(embedding=own) for each, own in zip(inputs, embeddings, strict=False)]
        if routes is not None:
            by_layer = torch.split(routes, [layer.active_experts for layer in self.layers], 1)
            if moe := self.config.experts:
                kernels.check_routes(routes, moe.routing.active, moe.n_routed_experts)
            inputs = [each._replace(routes=ids.contiguous()) for each, ids in zip(inputs, by_layer, strict=True)]
        return [*inputs[:-1], inputs[-1]._replace(output_rows=outputs)]  # No later layer reads the other rows.

    def forward_layers(self, x: Tensor, layer_inputs: Sequence[LayerInputs], *, recompute: bool = False) -> Tensor:
        """Without `output_rows`, this calls nothing but kernels, so the engine can record it as a graph."""
        run = partial(checkpoint, use_reentrant=False, preserve_rng_state=False) if recompute else operator.call
        shared = Shared()
        for layer, inputs in zip(self.layers, layer_inputs, strict=True):
            x, shared = run(partial(layer, shared=shared, inputs=inputs), x)
        return self.merge_streams(x)

    def merge_streams(self, x: Tensor) -> Tensor:
        """Takes the last layer's output. With hyper-connections, it returns the mean of the streams."""
        return kernels.mix_streams(x, None, None, 1, self.config.hidden_size) if self.config.hyper else x


class ChunkedLogits(NamedTuple):
    """Predictions whose logits are computed a few rows at a time, and are never held whole."""

    states: Tensor
    head: Matrix

    def logprobs(
        self, tokens: Tensor, temperature: float, top_p_sets: Sequence[TopPSet | None]
    ) -> tuple[Tensor, Tensor]:
        return kernels.token_logprobs(self.states, self.head, tokens, temperature, top_p_sets)

    def logits(self, rows: slice) -> Tensor:
        return kernels.logits(self.states[rows], self.head)

    def loss(self, loss: LogitLoss) -> Tensor:
        return kernels.head_loss(self.states, self.head, loss)


class LanguageModel(Backbone, CausalLM):
    config: ModelConfig

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.num_hidden_layers)
        self.norm = RMSNorm(config, "model.norm")
        untied = Matrix({"lm_head.weight": config.vocab_size}, config.hidden_size, maps=())
        self.lm_head = self.embed_tokens if config.tie_word_embeddings else untied
        self.lm_head.soft_cap = config.logit_soft_cap
        set_precision([self.lm_head], config, head=self.lm_head)

    def final_norm(self, x: Tensor) -> Tensor:
        """Turns the residual stream into the states that the LM head reads."""
        return self.norm(x)

    def predict(self, batch: TokenBatch, routes: Tensor | None = None, *, recompute: bool = False) -> ChunkedLogits:
        return ChunkedLogits(self.final_norm(self(batch, routes=routes, recompute=recompute)), self.lm_head)
