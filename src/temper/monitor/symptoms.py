"""The ways in which a run goes wrong, as its metrics show them. docs/guides/report.md lists the thresholds."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Literal, NamedTuple

from temper.monitor.curves import Row
from temper.monitor.recipe import StoredRecipe
from temper.monitor.trend import WINDOW_STEPS, Trend, mean

_TOOL_CALLS = 16
# For each loss that masks: the share of masked tokens that is too high, and the keys of its lower and upper limit.
_WINDOWS = {
    "dis": (0.1, "eps_low", "eps_high"),
    "clip": (0.25, "clip_low", "clip_high"),
    "icepop": (0.25, "pop_ratio", "pop_ratio"),
    "dppo": (0.1, "dppo_delta", "dppo_delta"),
    "gspo": (0.6, "gspo_low", "gspo_high"),  # Its window is so narrow that any drift masks about half.
}


class Symptom(NamedTuple):
    title: str
    evidence: str
    advice: str
    """Recipe keys stand between backticks."""
    level: Literal["warning", "note"] = "warning"
    rows: Sequence[Row] = ()
    """The steps that show it, if they are not the trend's window."""


SymptomCheck = Callable[[Trend, StoredRecipe], Symptom | None]


def _steps(trend: Trend) -> str:
    return f"steps {trend.window[0]['step']:.0f} to {trend.window[-1]['step']:.0f}"


def _lower_lr(trend: Trend) -> str:
    lr = trend.window[-1].get("actor/lr")
    return "a lower `algorithm.lr`" + (f" (now {lr:.2g})" if lr else "")


def _higher_kl(recipe: StoredRecipe) -> str:
    has_one = recipe.get("algorithm.kl_coef")
    return f"a higher {recipe.cite('algorithm.kl_coef')}" if has_one else "a KL term: `algorithm.kl_coef = 0.01`"


def _explore_more(trend: Trend, recipe: StoredRecipe) -> str:
    higher = f"a higher {recipe.cite('rollout.temperature')} or {recipe.cite('algorithm.entropy_coef')}"
    return f"Try {_lower_lr(trend)}, {higher}, or {_higher_kl(recipe)}."


def equal_rewards(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    if not (recipe.learns_from_rewards and trend.now.spread < 1e-9):
        return None
    seen = f"All {trend.now.episodes:,.0f} episodes of {_steps(trend)} got {trend.now.mean:g}"
    if trend.top > trend.now.mean + 1e-6 * (1 + abs(trend.now.mean)) and trend.now.mean > trend.first.mean:
        return Symptom(
            "The policy is stuck below its best",
            f"{seen}, though earlier ones earned up to {trend.top:g}: it has stopped exploring.",
            _explore_more(trend, recipe),
        )
    if trend.is_solved:
        advice = "Give it harder tasks, or lower its `weight` or the run's `steps`."
        return Symptom("The tasks are solved", f"{seen}, so they teach no more.", advice, "note")
    return Symptom(
        "Every reward is equal",
        f"{seen}, so none is better than another and there is nothing to learn.",
        "Read a few episodes to see that `reward` scores them as you meant. If it does, give partial credit, mix in "
        f"easier or harder tasks, begin with a few steps of SFT, or raise {recipe.cite('rollout.temperature')}.",
    )


def equal_groups(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    share = mean(trend.window, "groups/equal_share")
    if not (recipe.learns_from_rewards and share > 0.92 and trend.now.spread > 1e-9) or trend.is_solved:
        return None
    filtering = "" if recipe.get("algorithm.filter_groups") else ", or set `algorithm.filter_groups = true`"
    return Symptom(
        "Nearly every group has equal rewards",
        f"In {share:.0%} of the groups of {_steps(trend)} all attempts got one reward, which teaches nothing.",
        f"Raise {recipe.cite('algorithm.group_size')} or {recipe.cite('rollout.temperature')}{filtering}.",
    )


def truncated(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    share, half = mean(trend.window, "truncated/share"), len(trend.window) // 2
    is_falling = mean(trend.window[half:], "truncated/share") < mean(trend.window[:half], "truncated/share") - 0.1
    if not share > 0.6 or is_falling:
        return None
    turns, tokens = mean(trend.window, "turns/mean"), mean(trend.window, "length/mean")
    max_turns, is_short = recipe.get("rollout.max_turns", 100), tokens < 0.6 * recipe.get("rollout.max_new_tokens", 0)
    if turns > max(1, 0.6 * max_turns) or (max_turns == 1 and is_short):
        limit = recipe.cite("rollout.max_turns")
    elif tokens > 0.6 * recipe.get("rollout.max_episode_tokens", float("inf")):
        limit = recipe.cite("rollout.max_episode_tokens")
    elif turns > 1 or is_short:
        limit = f"{recipe.cite('rollout.max_new_tokens')} or {recipe.cite('rollout.context_tokens')}"
    else:
        limit = recipe.cite("rollout.max_new_tokens")
    return Symptom(
        "Most replies are truncated",
        f"A limit cut off {share:.0%} of the episodes of {_steps(trend)}, so the reward sees unfinished work.",
        f"Raise {limit}. If the answer comes first and the model then rambles on, end the turn with `rollout.stop`.",
    )


def reward_fell(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    best, now = trend.best, trend.now
    if not (best.is_above(now, 6) and best.mean - now.mean > max(best.spread, now.spread)):
        return None
    return Symptom(
        "The reward has collapsed",
        f"It was {best.mean:.3g} around step {best.step:.0f}, and is {now.mean:.3g} in {_steps(trend)}.",
        f"Unless the tasks or the reward changed then, try {_lower_lr(trend)}, or {_higher_kl(recipe)}. "
        "To go on from before the fall, give best/ or an earlier checkpoint to `--from`.",
    )


def entropy_collapse(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    # A step of equal groups alone skips the trainer's pass, and logs an entropy of 0.
    measured = [row for row in trend.window if row.get("groups/equal_share") != 1]
    before, now = mean(trend.opening, "actor/entropy"), mean(measured, "actor/entropy")
    if not (recipe.learns_from_rewards and now < min(0.1, before / 10) and trend.is_stalled(0.5)):
        return None
    return Symptom(
        "Entropy is collapsing",
        f"It fell from {before:.2f} to {now:.3f} while the reward stalled at {trend.now.mean:.3g}: the policy has "
        "stopped exploring.",
        _explore_more(trend, recipe),
    )


def many_masked(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    share, lag = mean(trend.window, "masked/share"), mean(trend.window, "lag/mean")
    loss, epochs = recipe.get("algorithm.loss", "dis"), recipe.get("algorithm.epochs", 1)
    if loss == "icepop" and epochs > 1 and not lag > 0:  # Fresh tokens are clipped, and not popped.
        loss = "clip"
    if loss not in _WINDOWS:
        return None
    too_many, low, high = _WINDOWS[loss]
    if not share > too_many:
        return None
    window = low if mean(trend.window, "masked/low") > share / 2 else high
    if lag > 0:
        cause = f"Episodes are {lag:.1f} versions old: lower {recipe.cite('max_lag')}, or try {_lower_lr(trend)}."
    elif epochs > 1:
        cause = f"Lower {recipe.cite('algorithm.epochs')}, or try {_lower_lr(trend)}."
    else:
        cause = "Episodes are fresh, so engine and trainer disagree: run `temper parity`."
    return Symptom(
        "Many tokens are masked",
        f"In {_steps(trend)}, {share:.0%} of the sampled tokens lay outside the loss's window and taught nothing.",
        f"{cause} As a last resort, widen it with {recipe.cite(f'algorithm.{window}')}.",
    )


def critic_not_learning(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    key = "critic/explained_variance"
    # Where all rewards are equal there is no variance to explain.
    rows = [row for row in trend.last(30, 768) if key in row and row.get("reward/std")]
    if len(rows) < 20:
        return None
    explained = median(row[key] for row in rows[len(rows) // 2 :])
    if explained < -0.5 and not trend.is_solved:
        seen, advice = "its values are worse than a constant", "Lower `critic.lr`, and scale rewards to about 0 to 1."
    elif explained < 0.01 and trend.last(60, 1920) and trend.is_stalled(1):
        seen = "the reward is not rising either"
        advice = (
            f"Raise {recipe.cite('critic.layers')} or `critic.warmup_steps`, set `critic.pretrain_on`, or do without "
            'a critic: `algorithm.name = "grpo"`.'
        )
        if abs(trend.now.mean) + trend.now.spread > 10:  # A new critic says 0, and moves slowly.
            advice = f"Let `reward` give about 0 to 1, not about {trend.now.mean:.3g}. {advice}"
    else:
        return None
    evidence = f"Its explained variance is {explained:.2f} after {rows[-1]['step']:.0f} steps, and {seen}."
    return Symptom("The critic is not learning", evidence, advice)


def trainer_starved(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    rows = [row for row in trend.window if row["step"] > 1]  # The first batch is always waited for.
    wait, train = mean(rows, "time/wait_s"), mean(rows, "time/train_s")
    if not (wait > max(1, 2 * train) and recipe.get("env")):  # A served model waits for its clients.
        return None
    if recipe.get("cluster.colocate"):  # Its devices are sampling meanwhile.
        return None
    if not recipe.get("max_lag"):
        advice = "Set `max_lag = 1`, so that the next batch plays while the trainer steps."
    elif mean(rows, "schedule/queued_s") > wait / 2:
        advice = "Episodes queue for the engines' cache: raise `engine.cache_tokens` or `schedule.concurrency`."
        advice += " With sliding or linear layers, `engine.cache_sequences` may be the limit."
    else:
        engines = recipe.cite("cluster.engines") if recipe.get("cluster") else "`engine.max_sequences`"
        advice = (
            f"Raise {recipe.cite('max_lag')}, so that more episodes play at once. If the timeline shows them "
            f"generating, raise {engines}; if in their environment, its `reward_workers`."
        )
    evidence = f"In {_steps(trend)} it waited {wait:.3g} s for each batch, and then trained for {train:.3g} s."
    return Symptom("The trainer is starved", evidence, advice, "note")


def many_left_out(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    counts = {cause: mean(trend.window, f"excluded/{cause}") for cause in ("errors", "no_reward", "stale")}
    lost, cause = sum(counts.values()), max(counts, key=counts.__getitem__)
    if not (share := lost / (lost + mean(trend.window, "size"))) > 0.25:
        return None
    why, advice = {
        "errors": ("failed", "Filter the episodes by the status error. For time-outs, raise `reward_timeout`."),
        "no_reward": ("got no reward", "Let `reward` return a number for a bad reply: None leaves an episode out."),
        "stale": ("were too old", f"Raise {recipe.cite('max_staleness')}, or unset it."),
    }[cause]
    evidence = f"In {_steps(trend)}, {share:.0%} of the episodes were not trained on, mostly because they {why}."
    return Symptom("Many episodes are left out", evidence, advice)


def tools_fail(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    """A few calls show how tools fare, so this waits for far fewer episodes than a trend in the reward does."""
    rows = trend.last(WINDOW_STEPS, _TOOL_CALLS, "tools/calls") if "tools/calls" in trend.history[-1] else []
    calls, errors = (sum(row.get(f"tools/{key}", 0) * row["size"] for row in rows) for key in ("calls", "errors"))
    if not errors > 0.9 * calls:
        return None
    return Symptom(
        "Nearly every tool call fails",
        f"In steps {rows[0]['step']:.0f} to {rows[-1]['step']:.0f}, {errors:,.0f} of {calls:,.0f} calls ended in an "
        "error, so the policy learns to do without its tools.",
        "Read the errors in a few episodes. Mend a tool that raises, and raise `tool_timeout` for one that is slow. If "
        "the calls are malformed, teach their format with SFT first.",
        rows=rows,
    )


def skipped_update(trend: Trend, recipe: StoredRecipe) -> Symptom | None:
    """This waits for no window, since the run may not live to fill one."""
    if not (row := trend.history[-1]).get("skipped/updates"):
        return None
    rewards = f", with rewards up to {row['reward/max']:.3g}" if "reward/max" in row else ""
    return Symptom(
        "A gradient was not finite",
        f"That skipped an update in step {row['step']:.0f}{rewards}.",
        "Keep `reward` at about 0 to 1, or try a lower `algorithm.lr`." if rewards else "Try a lower `algorithm.lr`.",
        rows=[row],
    )


ENV_CHECKS: tuple[SymptomCheck, ...] = equal_rewards, truncated
RUN_CHECKS: tuple[SymptomCheck, ...] = (
    reward_fell,
    equal_groups,
    entropy_collapse,
    many_masked,
    critic_not_learning,
    many_left_out,
    trainer_starved,
)
