"""The arms of the study, in the order that they run. Every key that an arm does not name has Temper's default."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sao_study.switches import ignore_lag, leave_summaries_untrained
from sao_study.tasks import LAKE, MAZE, Task

from temper.run.loop import Loop

Setting = tuple[str, ...]
"""Overrides of a recipe, such as "algorithm.lr=0.001"."""

GRPO, LONG_LAG, FAST = "algorithm.name=grpo", "max_lag=32", "algorithm.lr=0.001"
BATCH_MEAN = f"algorithm.name={Path(__file__).with_name('switches.py')}:BatchMean"
LOW_ALPHA, SLOW_CRITIC = "algorithm.alpha=0.3", "critic.lr=0.003"
LAKE_GRPO = GRPO, "algorithm.lr=0.0005"

RATES = tuple((f"algorithm.lr={rate}",) for rate in (0.001, 0.002, 0.004))
RATES_AND_GROUPS = tuple((*rate, f"algorithm.group_size={size}") for size in (2, 4, 8, 16) for rate in RATES)


@dataclass(frozen=True)
class Arm:
    label: str
    task: Task
    overrides: Setting = ()
    search: tuple[Setting, ...] = ()
    """The arm takes the best of these."""
    tuned_as: str | None = None
    """The arm whose best setting it takes, in place of a search of its own."""
    seeds: int = 8
    switch: Callable[[Loop], None] | None = None
    has_gap: bool = False
    pretrains: bool = False
    critic_shares: tuple[float, ...] = ()
    """After these shares of the steps, the critic is compared with the true values."""


ARMS = {
    "sao": Arm("SAO", MAZE, search=RATES, critic_shares=(0.2, 0.5)),
    "grpo": Arm("GRPO", MAZE, (GRPO,), RATES_AND_GROUPS),
    "batch-mean": Arm("One rollout, with the batch's mean", MAZE, (BATCH_MEAN,), RATES),
    "low-alpha": Arm("SAO, alpha 0.3", MAZE, (LOW_ALPHA,), RATES),
    "slow-critic": Arm("SAO, slower critic", MAZE, (SLOW_CRITIC,), tuned_as="sao", critic_shares=(0.2, 0.5)),
    "slow-critic-low-alpha": Arm("SAO, slower critic, alpha 0.3", MAZE, (SLOW_CRITIC, LOW_ALPHA), tuned_as="sao"),
    "untrained-summaries": Arm("SAO, summaries not trained", MAZE, search=RATES, switch=leave_summaries_untrained),
    "untrained-summaries-same-rate": Arm(
        "SAO, summaries not trained, SAO's rate", MAZE, tuned_as="sao", switch=leave_summaries_untrained
    ),
    "no-compaction": Arm("SAO, no compaction", MAZE, ("rollout.compaction.max_compactions=0",), RATES),
    "no-warm-up": Arm("SAO, no warm-up", MAZE, ("critic.warmup_steps=0",), tuned_as="sao"),
    "pretrained": Arm("SAO, critic pre-trained", MAZE, ("critic.warmup_steps=0",), tuned_as="sao", pretrains=True),
    "lag-8": Arm("SAO, lag 8", LAKE, critic_shares=(0.1, 0.3, 1)),
    "lag-32": Arm("SAO, lag 32", LAKE, (LONG_LAG,)),
    "fast-lag-8": Arm("SAO, 5 times the rate, lag 8", LAKE, (FAST,)),
    "fast-lag-32": Arm("SAO, 5 times the rate, lag 32", LAKE, (FAST, LONG_LAG)),
    "fast-dis": Arm("SAO with DIS, 5 times the rate", LAKE, (FAST, "algorithm.loss=dis"), seeds=3),
    "grpo-clip": Arm("GRPO", LAKE, LAKE_GRPO, seeds=3),
    "grpo-icepop": Arm("GRPO with IcePop", LAKE, (*LAKE_GRPO, "algorithm.loss=icepop"), seeds=3),
    "grpo-blind": Arm("GRPO, blind to lag", LAKE, LAKE_GRPO, seeds=3, switch=ignore_lag),
    "grpo-gap": Arm("GRPO, with a log-prob gap", LAKE, LAKE_GRPO, seeds=3, has_gap=True),
}
