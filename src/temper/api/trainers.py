"""From a recipe to its trainer, in this process or as one rank of several."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from temper import kernels
from temper.api.algorithms import plain_algorithm
from temper.api.loading import load_hf_model, open_any_model, open_model
from temper.api.teachers import in_store, open_frozen, open_store, plan_store
from temper.errors import InputError
from temper.kernels import Role
from temper.models.checkpoint import Checkpoint
from temper.models.decoder import Backbone, LanguageModel
from temper.models.files import ModelFiles
from temper.models.lora import LR_FACTOR, initial_adapters
from temper.models.module import Roles
from temper.models.predictor import Predictor
from temper.run.memory import check_fits, rank_bytes
from temper.run.recipe import Recipe
from temper.seeds import derive_seed
from temper.train.actor import Actor, trained_model
from temper.train.algorithm import Algorithm
from temper.train.critic import Critic, ValueHead, ValueModel
from temper.train.holding import Holding
from temper.train.learner import Criterion, Learner, default_lr
from temper.train.opd import Distillation
from temper.train.ranks import ALONE, Ranks
from temper.train.reinforcement import Reference, Reinforcement
from temper.train.sao import Sao, SaoConfig
from temper.train.sft import Sft, SftConfig
from temper.train.store import Budgets, TieredStore
from temper.train.teachers import Teachers

_MOST_LR = 1e-2


@contextmanager
def open_learner(recipe: Recipe, budgets: Budgets | None, ranks: Ranks = ALONE) -> Iterator[Learner]:
    checkpoint, device = open_any_model(recipe.model, recipe.backend), kernels.find_device(recipe.device)
    models = (
        _Ours(checkpoint, recipe, device, ranks)
        if isinstance(checkpoint, Checkpoint)
        else _Transformers(checkpoint, recipe, device)
    )
    is_sft = isinstance(recipe.algorithm, SftConfig)
    lr = recipe.algorithm.lr or min(
        _MOST_LR, default_lr(models.size) * (10 if is_sft else 1) * (LR_FACTOR if recipe.lora else 1)
    )
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(recipe, budgets, device))) if budgets else None
        actor = Actor(models.actor, recipe.trainer, 1.0 if is_sft else recipe.rollout.temperature, models.holding)
        criterion = _criterion(recipe, models, actor, lr, store)
        yield Learner(actor, criterion, lr, recipe.optimizer, recipe.steps, push_every=recipe.push_every, store=store)


@contextmanager
def open_rank(recipe: Recipe, ranks: Ranks, out: Path = Path()) -> Iterator[Learner]:
    """On a node that only this process can measure."""
    if not out.is_dir():
        raise InputError(f"trainer rank {ranks.rank} does not see {out}; --out must be on a disk that the ranks share")
    checkpoint, device = open_model(recipe.model), kernels.find_device(recipe.device)
    advice = "Raise cluster.trainers, or lower critic.layers or trainer.micro_batch_tokens."
    needs = rank_bytes(checkpoint.config, recipe, ranks.size, gpu=device.type == "cuda")
    spare = check_fits(f"trainer rank {ranks.rank}", needs, advice, kernels.free_memory(device))
    frozen = {name: open_frozen(name, recipe) for name in recipe.frozen_models}
    with open_learner(recipe, plan_store(recipe, checkpoint, frozen, spare, ranks.size), ranks) as learner:
        yield learner


class _Ours:
    """A run's models, on Temper's own definition."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, device: torch.device, ranks: Ranks) -> None:
        self._checkpoint, self._recipe, self._device, self._ranks = checkpoint, recipe, device, ranks
        self.size = LanguageModel(checkpoint.config).size()
        self.actor, role = trained_model(checkpoint.config, recipe.lora)
        self.holding = self._hold(self.actor, role, recipe.seed)

    def critic(self) -> tuple[ValueHead, Holding]:
        values = ValueModel(self._checkpoint.config, self._recipe.critic, self._recipe.lora).move_head(self._device)
        if self._recipe.lora and self._ranks.size == 1:
            values.backbone.borrow(self.actor)
        return values, self._hold(values.backbone, values.role, derive_seed(self._recipe.seed, "critic"))

    def base(self) -> Predictor:
        return LanguageModel(self._checkpoint.config).borrow(self.actor).allocate(Role.FORWARD, self._device)

    @kernels.core()
    def _hold(self, model: Backbone, role: Roles, seed: int) -> Holding:
        tensors, adapters = (
            self._checkpoint.tensors,
            initial_adapters(model, seed),
        )  # Checked before any memory is taken.
        if self._ranks.size == 1:
            return Holding(model.allocate(role, self._device).load(tensors, adapters))
        from temper.train.sharding import Sharded  # FSDP takes a second to import.

        return Sharded(model, role, tensors, self._ranks, self._device, adapters)


class _Transformers:
    """The same, on transformers' definition."""

    def __init__(self, checkpoint: ModelFiles, recipe: Recipe, device: torch.device) -> None:
        self._checkpoint, self._recipe, self._device = checkpoint, recipe, device
        base = load_hf_model(checkpoint, device, fp32=recipe.lora is None, overlaps=recipe.overlaps)
        self.size = base.size()
        self.actor = base.adapt(recipe.lora, recipe.seed, trains=True) if recipe.lora else base.unfreeze()
        self.holding = Holding(self.actor)

    def critic(self) -> tuple[ValueHead, Holding]:
        config, lora, outline = self._recipe.critic, self._recipe.lora, self._checkpoint.config
        model = (
            self.actor.sharing()
            if lora
            else load_hf_model(self._checkpoint, kernels.CPU, fp32=True, overlaps=self._recipe.overlaps)
        )
        model = model.cut_to(config.depth(outline), self._device)
        which = model.layer_parts(attention=not config.freeze_attention, adapted=lora is not None)
        if lora:
            model.adapt(
                lora.model_copy(update={"targets": None}),
                derive_seed(self._recipe.seed, "critic"),
                trains=True,
                which=which,
            )
        else:
            model.unfreeze(which)
        return ValueHead(model, model.width()).move_head(self._device), Holding(model)

    def base(self) -> Predictor:
        return self.actor.sharing()


def _criterion(
    recipe: Recipe, models: _Ours | _Transformers, actor: Actor, lr: float, store: TieredStore | None
) -> Criterion:
    config, algorithm, device = recipe.algorithm, plain_algorithm(recipe), actor.model.device
    if isinstance(config, SftConfig):
        return Sft(actor, config.router_bias_rate)
    if isinstance(config, SaoConfig):
        values, holding = models.critic()
        critic = Critic(values, recipe.critic, lr, recipe.optimizer, recipe.trainer, store, holding)
        algorithm = Sao(config, critic, recipe.critic.warmup(recipe.steps))
    assert isinstance(algorithm, Algorithm)
    if not recipe.frozen_models:
        return Reinforcement(actor, algorithm)
    files = {name: open_frozen(name, recipe) for name in recipe.frozen_models}
    stored = in_store(recipe, files, actor.ranks.size)
    resident = {
        name: models.base()
        if recipe.lora and name == recipe.model
        else load_hf_model(one, device, overlaps=recipe.overlaps)
        for name, one in files.items()
        if name not in stored
    }
    frozen, by_env = (
        Teachers(stored, store, device, resident),
        {env.name: env.teacher for env in recipe.env if env.teacher},
    )
    reference = Reference(frozen, recipe.reference) if recipe.reference else None
    distil = partial(Distillation, recipe.distill, frozen, by_env, actor) if by_env else None
    return Reinforcement(actor, algorithm, reference, distil)
