"""The bytes that tokens take in the trainer's passes. `make bench NAME=scale` checks the counts."""

from collections import Counter
from functools import cache, lru_cache
from typing import NamedTuple

from temper.kernels import PAGE_TOKENS
from temper.models.config import ModelConfig
from temper.models.layer import DecoderLayer
from temper.parallel.config import Degrees
from temper.run.build.layer_memory import Half, LayerMemory
from temper.train.config import TrainerConfig

_UNDIVIDED = Degrees()
_INDEX_SCORES = 1 << 26
_PACKING_BYTES = 300
"""What Python's lists and tables take for each token of a micro-batch, on the host."""


class Pass(NamedTuple):
    """A rank's part of one micro-batch."""

    tokens: int
    recomputes: bool


class Activations(NamedTuple):
    """The bytes of activations at three moments of a backward pass."""

    at_head: int
    in_mlp: int
    """The most in any layer, as the MLP's gradient begins."""
    in_attention: int
    """The most in any layer, once the MLP's activations are freed."""


class _PerToken(NamedTuple):
    at_head: int
    mixers: dict[Half, int]
    mlps: dict[Half, int]
    """For each kind of half, what is kept before the last one of that kind."""


def largest_passes(trainer: TrainerConfig, longest: int, degrees: Degrees = _UNDIVIDED) -> list[Pass]:
    """A full micro-batch, and the longest sequence if a rank's part of that is larger."""
    budget, mode = trainer.token_budget, trainer.activation_checkpointing
    own = -(-longest // (degrees.context * degrees.tensor))
    return [Pass(budget, mode is True), *([Pass(own, mode is not False)] if own > budget else [])]


def activations(
    model: ModelConfig, one: Pass, degrees: Degrees = _UNDIVIDED, *, gpu: bool = True, frozen: bool = False
) -> Activations:
    memory, tokens = LayerMemory(model.hidden_size, degrees, gpu, frozen), one.tokens
    each = _per_token(model, memory, one.recomputes)

    def peak(halves: dict[Half, int]) -> int:
        return max(
            tokens * (before + half.kept + half.working) + min(tokens, half.scratch_tokens) * half.scratch
            for half, before in halves.items()
        )

    in_attention = peak(each.mixers)
    if gpu and model.indexer:  # It scores only so many pairs at a time, and has as much room again for the best.
        pairs = tokens * tokens * memory.sequence // (model.indexer.index_kpool or 1)
        in_attention = max(in_attention, tokens * max(each.mixers.values()) + 4 * min(2 * pairs, _INDEX_SCORES))
    return Activations(tokens * each.at_head, peak(each.mlps), in_attention)


def activation_bytes(model: ModelConfig, trainer: TrainerConfig, longest: int) -> int:
    """The peak in a process that works alone."""
    return max(max(activations(model, one)) for one in largest_passes(trainer, longest))


def layer_bytes(model: ModelConfig) -> int:
    """The most that one layer keeps of one token for the backward pass."""
    memory = LayerMemory(model.hidden_size, _UNDIVIDED)
    return max(sum(half.kept for half in memory.halves(layer)) + _selection(layer) for layer in _layers(model))


@cache
def _per_token(model: ModelConfig, memory: LayerMemory, recomputes: bool) -> _PerToken:
    layers, row = _layers(model), 4 * model.hidden_size
    stream, halves = row * (model.hyper.hc_mult if model.hyper else 1), {one: memory.halves(one) for one in set(layers)}
    kept, mixers, mlps = _outside_layers(model, memory) + 2 * row, {}, {}
    for mixer, mlp in (halves[layer] for layer in layers):
        mixers[mixer], mlps[mlp] = kept, kept + mixer.kept
        kept += stream if recomputes else mixer.kept + mlp.kept  # A layer that is computed again keeps only its input.
    return _PerToken(kept, mixers, mlps)


def _outside_layers(model: ModelConfig, memory: LayerMemory) -> int:
    """What lasts for the whole pass: the scratch caches, the selections, and what the layers read of the embeddings."""
    layers = Counter(_layers(model))
    specs = [layer.cache_spec for layer in layers]
    pages = sum({spec.kv for spec in specs if not spec.states}) + max(spec.index_keys for spec in specs)
    size = memory.sequence * 2 * pages // PAGE_TOKENS + 4 * model.rotary_dim
    size += sum(count * _selection(layer) for layer, count in layers.items())
    if model.per_layer_size:  # Their projection in fp32, themselves and their gradient.
        size += 8 * model.num_hidden_layers * model.per_layer_size + 2 * model.hidden_size
    if not memory.gpu:
        size += max(map(memory.cpu_scratch, layers)) + memory.sequence * _PACKING_BYTES
    return size


def _selection(layer: DecoderLayer) -> int:
    return 4 * layer.self_attn.indexer.top_k if layer.self_attn.indexer else 0


@lru_cache(4)
def _layers(model: ModelConfig) -> list[DecoderLayer]:
    """The model's layers, with no memory. One object stands for all whose parts have the same shapes."""
    by_form: dict[object, DecoderLayer] = {}
    return [
        by_form.setdefault(tuple((type(part), getattr(part, "shape", None)) for part in layer.modules()), layer)
        for layer in (DecoderLayer(model, number) for number in range(model.num_hidden_layers))
    ]
