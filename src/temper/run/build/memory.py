"""The memory that a rank needs, from the model's config alone. A run's checks and `temper plan` both use it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from temper.algorithms.base import RlConfig
from temper.algorithms.sao import SaoConfig
from temper.engine.cache_layout import CacheLayout, CacheSize
from temper.engine.memory import step_bytes
from temper.engine.pushed_processes import handoff_bytes
from temper.engine.staging import receiving_bytes
from temper.errors import InputError
from temper.kernels import Experts, LatentUp, Matrix, Role, Weight
from temper.kernels.cpu import KEPT_LOGIT_BYTES
from temper.machine import available_memory, gigabytes
from temper.models.base import Model, Roles, is_projection, role_of, weights_of
from temper.models.config import BaseModelConfig, ModelConfig
from temper.models.decoder import LanguageModel
from temper.models.mtp import Drafter
from temper.models.precision import packed_bytes
from temper.parallel.config import Degrees
from temper.parallel.mesh import Mesh
from temper.parallel.ranks import Ranks
from temper.recipe.schema import Recipe
from temper.run.build.activations import Activations, activations, largest_passes
from temper.train.actor import build_policy
from temper.train.critic import ValueModel

ENGINE, ACTOR, CRITIC, TEACHER = "engine", "actor and its optimizer", "critic", "teacher"
GATHERED, ACTIVATIONS = "gathered weights", "activations"

Sizes = Mapping[Role, int]
"""The bytes for each parameter of a role."""

# Every weight is packed in bf16 for the forward pass, and on a CPU also transposed for the backward pass. A trained
# one adds an fp32 master, a gradient and two moments. FSDP2 keeps no packed copies, and a frozen shard is bf16.
_CPU_BYTES: Sizes = {Role.FORWARD: 2, Role.FROZEN: 4, Role.TRAINED: 20}
_GPU_BYTES: Sizes = {Role.FORWARD: 2, Role.FROZEN: 2, Role.TRAINED: 18}
_SHARD_BYTES: Sizes = {Role.FORWARD: 2, Role.FROZEN: 2, Role.TRAINED: 16}
_BF16: Sizes = dict.fromkeys(Role, 2)
_GRADIENT: Sizes = {Role.TRAINED: 4}
_LOGIT_BYTES, _GPU_HEAD_ROWS, _CPU_HEAD_ROWS = 10, 1024, 160
_GPU_KEPT_LOGIT_BYTES = 1280 << 20
_SUMMED_IN_PLACE = Matrix, Experts, LatentUp
_UNDIVIDED = Degrees()
CUDA_CONTEXT = 768 << 20
"""An allowance for what the driver keeps for one process on a GPU. It has not been measured."""


class Parameters(Counter[tuple[Role, str, int]]):
    """Counts parameters by their role, the degree that divides them, and the number that it must divide."""

    @classmethod
    def of(cls, weights: Iterable[Weight], role: Roles) -> Self:
        counts = cls()
        for weight in weights:
            degree, number = ("tensor", weight.shape[0]) if is_projection(weight) else ("", 1)
            if isinstance(weight, Experts):
                degree, number = "expert", weight.stack.matrices
            counts[role_of(weight, role), degree, number] += weight.shape.numel()
        return counts

    def by_ways(self, sizes: Sizes, degrees: Degrees) -> Counter[int]:
        """The bytes of the parts that a rank computes with, by the number of parts that their weights have."""
        parts = Counter[int]()
        for (role, degree, number), count in self.items():
            ways = getattr(degrees, degree, 1)
            ways = 1 if number % ways else ways
            parts[ways] += count * sizes.get(role, 0) // ways
        return parts

    def divisible_by(self, degree: str) -> int:
        """The number of which that degree must be a divisor."""
        return math.gcd(*(number for _, own, number in self if own == degree)) or 1

    def bytes(self, sizes: Sizes, degrees: Degrees = _UNDIVIDED) -> int:
        return self.by_ways(sizes, degrees).total()


def model_bytes(model: Model, role: Roles, *, gpu: bool = False) -> int:
    sizes = _GPU_BYTES if gpu else _CPU_BYTES
    in_bf16 = sum(weight.local_shape.numel() * sizes[role_of(weight, role)] for weight in model.weights())
    return in_bf16 - _saved_by_8_bits(model.weights(), role, gpu=gpu).alone


class _Saved(NamedTuple):
    """Bytes in one process, and in all ranks of a sharded trainer together."""

    alone: int
    sharded: int


def _saved_by_8_bits(weights: Iterable[Weight], role: Roles, *, gpu: bool) -> _Saved:
    """A matrix's codes and scales take the place of its bf16 copy, of any transposed one, and of frozen shards."""
    alone = sharded = 0.0
    for weight in weights:
        if (size := packed_bytes(weight, gpu=gpu)) < 2:
            count, own = weight.local_shape.numel(), role_of(weight, role)
            alone += count * ((2 if gpu or own is Role.FORWARD else 4) - size)
            sharded += 0 if own is Role.TRAINED else count * (2 - size)
    return _Saved(int(alone), int(sharded))


class TrainerMemory:
    def __init__(
        self, model: ModelConfig, recipe: Recipe, teachers: Sequence[ModelConfig] = (), *, gpu: bool = False
    ) -> None:
        self.model, self.recipe, self.teachers, self.gpu = model, recipe, teachers, gpu
        actor, role = build_policy(model, recipe.lora)
        self._models = {ACTOR: Parameters.of(actor.weights(), role)}
        self._saved = {ACTOR: _saved_by_8_bits(actor.weights(), role, gpu=gpu)}

        def is_quantized(weight: Weight) -> bool:
            return packed_bytes(weight, gpu=gpu) < 2

        quantized = (Parameters.of([weight], role) for weight in filter(is_quantized, actor.weights()))
        self._quantized = list({frozenset(weight.items()): weight for weight in quantized}.values())
        if isinstance(recipe.algorithm, SaoConfig):
            critic = ValueModel(model, recipe.critic, recipe.lora)
            self._models[CRITIC] = Parameters.of(critic.backbone.weights(), critic.role)
            self._saved[CRITIC] = _saved_by_8_bits(critic.backbone.weights(), critic.role, gpu=gpu)
        layers = {frozenset(Parameters.of(own, role).items()): own for own in map(weights_of, actor.layers)}.values()
        self._layers = [(Parameters.of(own, role), Parameters.of(filter(is_quantized, own), role)) for own in layers]
        trained = (
            weight for layer in actor.layers for weight in weights_of(layer) if role_of(weight, role) is Role.TRAINED
        )
        apart = (weight for weight in trained if not (gpu and type(weight) in _SUMMED_IN_PLACE))
        self._largest_gradient = 4 * max((weight.shape.numel() for weight in apart), default=0)
        outside = set(actor.weights()).difference(*map(weights_of, actor.layers))
        self._outside = Parameters.of(outside, role)
        self._table_gradients = Parameters.of(outside - {actor.embed_tokens, actor.lm_head}, role).bytes(_GRADIENT)
        self.experts, self.projection_rows = map(self._models[ACTOR].divisible_by, ("expert", "tensor"))
        self._teachers = [Parameters.of(LanguageModel(config).weights(), Role.FORWARD) for config in teachers]

    def of_rank(self, ranks: int, longest: int = 0, degrees: Degrees = _UNDIVIDED) -> dict[str, int]:
        """The bytes of each part at the peak of a step. `longest` is the most tokens in a sequence, if known."""
        parts = self.at_rest(ranks)
        parts[ACTOR] += self._models[ACTOR].bytes(_GRADIENT) // ranks  # The critic's has been freed by then.
        # The backward pass makes one 8-bit matrix at a time bf16. A CPU goes through fp32.
        unpacked = dict.fromkeys(Role, 2 if self.gpu else 6)
        unpacked[Role.TRAINED] += ranks > 1  # FSDP2 gathers it in bf16, so its codes are made anew.
        parts[ACTOR] += max((weight.bytes(unpacked, degrees) for weight in self._quantized), default=0)
        if self._teachers:  # The store needs room for one at a time.
            parts[TEACHER] = max(teacher.bytes(_BF16, degrees) for teacher in self._teachers)
        frozen = self.recipe.lora is not None and not any(
            key[:2] == (Role.TRAINED, "expert") for key in self._models[ACTOR]
        )
        moments: list[tuple[int, int]] = []
        for one in largest_passes(self.recipe.trainer, longest, degrees):
            active = activations(self.model, one, degrees, gpu=self.gpu, frozen=frozen)
            moments += self._moments(active, one.tokens, ranks, degrees)
        gathered, used = max(moments, key=sum)
        return parts | ({GATHERED: gathered, ACTIVATIONS: used} if ranks > 1 else {ACTIVATIONS: gathered + used})

    def at_rest(self, ranks: int) -> dict[str, int]:
        """What a rank holds between two steps."""
        recipe, parts = self.recipe, {}
        moments = 0 if recipe.offloads_optimizers else 4 if recipe.optimizer.name == "muon" else 8
        for name, parameters in self._models.items():
            sizes = _SHARD_BYTES if ranks > 1 else _GPU_BYTES if self.gpu else _CPU_BYTES
            borrows = name == CRITIC and recipe.lora and ranks == 1  # The frozen weights are then the actor's.
            sizes = ({} if borrows else dict(sizes)) | {Role.TRAINED: sizes[Role.TRAINED] - 12 + moments}
            saved = self._saved[name].sharded if ranks > 1 else 0 if borrows else self._saved[name].alone
            parts[name] = (parameters.bytes(sizes) - saved) // ranks
        return parts

    def offloaded(self, ranks: int) -> int:
        """The bytes of a rank's moments that are in host memory or on disk."""
        each = (4 if self.recipe.optimizer.name == "muon" else 8) * self.recipe.offloads_optimizers
        return sum(model.bytes({Role.TRAINED: each}) for model in self._models.values()) // ranks

    def _moments(self, active: Activations, tokens: int, ranks: int, degrees: Degrees) -> Iterable[tuple[int, int]]:
        """The moments of a backward pass that can be its peak. Each has bytes of whole weights, and of activations."""
        model = self.model
        head = model.vocab_size * model.hidden_size
        logits, head_gradient = self._logit_bytes(tokens), 0 if self.recipe.lora else 4 * head
        if ranks == 1 and self.gpu:
            yield 0, active.at_head + logits
            yield self._largest_gradient, max(active)
            return
        if ranks == 1:  # Autograd makes a gradient as a new tensor, and then adds it to the sum.
            yield head_gradient, active.at_head + logits
            yield head_gradient * model.tie_word_embeddings + self._largest_gradient, max(active)
            yield head_gradient * (1 + 2 * model.tie_word_embeddings), 0
            yield head_gradient * model.tie_word_embeddings + self._table_gradients, 0
            return
        # The embedding and the head stay gathered, and the head's gradient waits for the embedding's.
        outside = self._outside.bytes(_BF16) + head_gradient
        yield outside + (0 if self.gpu else 4 * head), active.at_head + logits
        for layer, quantized in self._layers:
            weights = layer.bytes(_BF16, degrees) - quantized.bytes({Role.FROZEN: 1}, degrees)
            gradient = layer.bytes(_GRADIENT, degrees)
            # FSDP2 has fetched the next layer, and still holds the gradient of the one before.
            yield outside + 2 * weights + gradient, active.in_mlp
            yield outside + 2 * weights + 2 * gradient, active.in_attention
            yield outside + weights + self._reducing(layer, ranks, degrees), active.at_head
            # The embedding's gradient. If it is tied, a GPU adds it to the head's, and a CPU makes their sum anew.
            tables = (0 if self.gpu else 2) if model.tie_word_embeddings else 1
            yield outside + head_gradient * tables + gradient, 0
        yield self._reducing(self._outside, ranks, degrees), 0

    def _logit_bytes(self, tokens: int) -> int:
        """Those that are kept for the backward pass, and the chunk at hand with its gradient."""
        vocab = self.model.vocab_size
        bitmaps = tokens * vocab // 8 if self.recipe.rollout.sampling.truncates else 0
        if not self.gpu:
            return _LOGIT_BYTES * vocab * _CPU_HEAD_ROWS + min(KEPT_LOGIT_BYTES, 4 * vocab * tokens) + bitmaps
        room, algorithm = _GPU_KEPT_LOGIT_BYTES // (4 * vocab), self.recipe.algorithm
        kept, at_hand = (tokens, 4) if tokens <= room else (room - room % _GPU_HEAD_ROWS, _LOGIT_BYTES)
        if self.recipe.distill.form != "sampled" or (isinstance(algorithm, RlConfig) and algorithm.entropy_coef):
            at_hand += 6  # These losses work on whole rows in fp32.
        return vocab * (4 * kept + at_hand * min(tokens, _GPU_HEAD_ROWS)) + bitmaps

    def _reducing(self, unit: Parameters, ranks: int, degrees: Degrees) -> int:
        """A gradient and FSDP2's copy of it. gloo copies it again, as does FSDP2 for a part that no rank shares."""
        parts = unit.by_ways(_GRADIENT, degrees)
        return sum(size * (3 if ways == ranks or not self.gpu else 2) for ways, size in parts.items())


class EngineRank(NamedTuple):
    """The bytes that one rank of an engine needs besides its KV cache."""

    weights: int
    """In a colocated rank, this includes the buffer that it shares with the trainer."""
    staging: int
    """For a push, which arrives while the old weights are in use."""
    step: int
    cache: CacheLayout
    context: int = 0
    """A second CUDA context, if there is no cluster and the engine has a process of its own."""

    @classmethod
    def of(cls, model: ModelConfig, recipe: Recipe, devices: int = 1, gpu_bytes: float | None = None) -> Self:
        """An engine of `devices` ranks. Without `gpu_bytes`, they are on CPUs."""
        degrees = recipe.engine.parallel.degrees(devices, model.any_experts)
        mesh = Mesh(tensor=Ranks(0, degrees.tensor), expert=Ranks(0, degrees.expert))
        policy, role = build_policy(model, recipe.lora)
        trained = [weight for weight in policy.divide(mesh).weights() if role_of(weight, role) is Role.TRAINED]
        held = trained if recipe.engine_shares_base else policy.weights()
        held = [*held, *(Drafter(model).divide(mesh).weights() if model.mtp else ())]
        gpu, staging, context = gpu_bytes is not None, 0, 0
        weights = int(sum(packed_bytes(weight, gpu=gpu) * weight.local_shape.numel() for weight in held))
        if recipe.cluster:
            bucket = int(recipe.cluster.bucket_bytes)
            staging = receiving_bytes(held, trained, bucket, gpu_bytes, devices, stages=not recipe.colocates)
            weights += min(bucket, weights) * recipe.colocates
        elif recipe.engine_has_process(gpu=gpu):
            bucket = min(handoff_bytes(gpu=gpu), weights)  # The shared buffer comes on top of the sender's two.
            staging, context = bucket + receiving_bytes(held, trained, bucket, stages=False), CUDA_CONTEXT * gpu
        return cls(
            weights,
            staging,
            step_bytes(model, recipe.engine, degrees) if gpu else 0,
            CacheLayout.of(model, recipe.engine),
            context,
        )


def least_cache(recipe: Recipe, longest: int) -> CacheSize:
    """The sizes that the recipe gives, or else room for one sequence."""
    return CacheSize(recipe.engine.cache_tokens or longest, recipe.engine.cache_sequences or 1)


def transformers_bytes(
    model: BaseModelConfig, parameters: int, recipe: Recipe, longest: int, frozen: int
) -> dict[str, int]:
    """A rougher estimate, since families differ in what they keep. A frozen parameter takes `frozen` bytes."""
    width, layers = model.hidden_size, model.num_hidden_layers
    adapters = 20 * recipe.lora.rank * width if recipe.lora else 0
    trained = 20  # A master, its rounding, a gradient and two moments, all held as fp32.
    parts = {ACTOR: frozen * parameters + 16 * adapters * layers if recipe.lora else trained * parameters}
    if isinstance(recipe.algorithm, SaoConfig):
        in_layer = max(0, parameters - model.vocab_size * width) // layers
        parts[CRITIC] = 16 * (adapters or in_layer) * recipe.critic.depth(model)
        parts[CRITIC] += 0 if recipe.lora else 4 * model.vocab_size * width
    layer, passes = 30 * frozen * width, largest_passes(recipe.trainer, longest)
    kept = max(one.tokens * (layers * 4 * width + 2 * layer if one.recomputes else layers * layer) for one in passes)
    return parts | {ACTIVATIONS: kept + 16 * model.vocab_size * passes[-1].tokens}


def check_fits(job: str, parts: Mapping[str, int], advice: str = "", free: int | None = None) -> int:
    """Returns the bytes that are left."""
    needed, free = sum(parts.values()), available_memory() if free is None else free
    if needed > free:
        detail = ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items())
        needs = f"{job} needs about {gigabytes(needed)} of memory ({detail})"
        raise InputError(f"{needs}, but {gigabytes(free)} is free. {advice}".strip())
    return free - needed
