"""Time to learn the records task: Temper against TRL's GRPOTrainer, on the same model, data, reward and seeds.

Each side trains until its training reward averages 0.85 over three steps in a row, of 32 episodes each. Loading the
model is not timed. The sides are:

trl                      TRL's GRPO, tuned.
grpo, sao                Temper with every default. The recipe names only the algorithm and the length of a reply.
tuned-grpo, tuned-sao    Temper, tuned with no more trials than TRL gets.
sao:KEY=VALUE,...        Temper with the keys given, for an experiment. `grpo:` works alike.

`--trl-setting` skips TRL's trials, for the winner of an earlier search. On a GPU, TRL generates with transformers.

Tuning has seeds of its own, which are not counted. On each counted seed all sides run in turn, and another goes first
each time. After an interrupt, the same command goes on from the last whole trial or seed.

The last line is JSON. `speedups` gives TRL's time over each side's, as the median, least and most over the seeds.
`ratio` is that median for `grpo`, and `sao_ratio` for `sao`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from math import inf
from pathlib import Path

import tomli_w
from peers import environments, processes, target
from peers.progress import Progress
from peers.spread import in_turn, spread

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "records"
TRL_SCRIPT = Path(__file__).resolve().parent / "peers" / "trl_learn.py"
POLL_SECONDS = 0.5
RATES_AND_GROUPS = ("8e-5", 8), ("8e-5", 4), ("1.6e-4", 8), ("4e-5", 8)
RATES_AND_CRITICS = ("4e-5", 4), ("8e-5", 4), ("4e-5", 2), ("4e-5", 10)


@dataclass(frozen=True)
class Outcome:
    """Where a run stood when it reached the target or, if it never did, at its last step."""

    reached: bool
    seconds: float
    episodes: int
    rewards: list[float]


Run = Callable[[str, int, float], Outcome]
"""Takes a setting, a seed, and the seconds after which to give up."""


def settings_of(side: str, trl_setting: str | None = None, device: str = "cpu") -> list[str]:
    """What a side may choose from. Both kinds of GRPO get the same rates and groups."""
    if side == "trl" and trl_setting:
        return [trl_setting]
    if side == "trl":  # Where bf16 is fast, TRL gets one trial more than Temper, without fp32 masters.
        has_bf16 = device == "cuda" or processes.multiplies_bf16()
        mixed, pure = ("autocast", ["lr=8e-5,group=4,precision=bf16"]) if has_bf16 else ("fp32", [])
        return [f"lr={lr},group={group},precision={mixed}" for lr, group in RATES_AND_GROUPS] + pure
    if side == "tuned-grpo":
        return [f"algorithm.name=grpo,algorithm.lr={lr},algorithm.group_size={size}" for lr, size in RATES_AND_GROUPS]
    if side == "tuned-sao":
        return [f"algorithm.name=sao,algorithm.lr={lr},critic.layers={depth}" for lr, depth in RATES_AND_CRITICS]
    return [f"algorithm.name={side.replace(':', ',', 1)}"]


def make_task(folder: Path, model: str, steps: int, device: str = "cpu") -> Path:
    folder.mkdir()
    shutil.copy(EXAMPLE / "reward.py", folder)
    subprocess.run([sys.executable, EXAMPLE / "make_data.py", folder], check=True)
    recipe = {"model": model, "device": device, "steps": steps, "batch_size": 32, "rollout": {"max_new_tokens": 16}}
    recipe |= {"eval": {"enabled": False}, "env": [{"data": "train.jsonl", "reward": "reward.py:score"}]}
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    return folder


def follow(metrics: Path, process: subprocess.Popen[bytes]) -> Iterator[dict[str, float]]:
    """Yields the rows of a metrics file as `process` writes them, until it exits."""
    seen, running = 0, True
    while running:
        time.sleep(POLL_SECONDS)
        running = process.poll() is None
        whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        yield from map(json.loads, whole_lines[seen:])
        seen = len(whole_lines)


def train_to_target(label: str, command: processes.Command, variables: dict[str, str], limit: float) -> Outcome:
    rewards: list[float] = []
    with (
        tempfile.TemporaryDirectory(prefix="temper-learn-") as out,
        processes.running(label, [*command, "--out", out], variables) as process,
    ):
        for row in follow(Path(out, "metrics.jsonl"), process):
            reward, seconds = row["reward/mean"], row["elapsed_s"]
            rewards.append(reward)
            print(f"{label}: step {row['step']}, {seconds:.0f} s, reward {reward:.2f}", file=sys.stderr)
            if target.reached(rewards) or seconds > limit:
                break
    if not target.reached(rewards):
        print(f"{label}: stopped without reaching the target", file=sys.stderr)
    return Outcome(target.reached(rewards), round(seconds, 2), int(row["episodes"]), [round(r, 3) for r in rewards])


def run_temper(task: Path, setting: str, seed: int, limit: float) -> Outcome:
    command = [sys.executable, "-m", "temper", "train", task / "recipe.toml", f"seed={seed}", *setting.split(",")]
    return train_to_target(f"Temper at {setting}, seed {seed}", command, {}, limit)


def run_trl(task: Path, args: argparse.Namespace, setting: str, seed: int, limit: float) -> Outcome:
    command = [args.trl_python or environments.TRL.python, TRL_SCRIPT, args.model, task, f"--device={args.device}"]
    command += [f"--seed={seed}", f"--steps={args.max_steps}"]
    command += [f"--micro-batch={args.trl_micro_batch}", *(f"--{pair}" for pair in setting.split(","))]
    return train_to_target(f"TRL at {setting}, seed {seed}", command, processes.allocator_variables(), limit)


def tune(run: Run, settings: list[str], seeds: list[int], progress: Progress) -> tuple[str, dict[str, list[dict]]]:
    """Returns the setting that reaches the target soonest over all `seeds`, and every trial.

    A trial stops once an earlier one has won. If none reaches the target, the highest last rewards win.
    """
    if len(settings) == 1:
        return settings[0], {}

    def trial(setting: str, limit: float) -> list[dict]:
        outcomes: list[Outcome] = []
        for seed in seeds:
            outcomes.append(run(setting, seed, limit - sum(outcome.seconds for outcome in outcomes)))
            if not outcomes[-1].reached:
                break
        return list(map(asdict, outcomes))

    def rank(outcomes: list[dict]) -> tuple[float, int, float]:
        seconds = sum(outcome["seconds"] if outcome["reached"] else inf for outcome in outcomes)
        return seconds, -len(outcomes), -sum(outcomes[-1]["rewards"][-target.STEPS :])

    trials: dict[str, list[dict]] = {}
    for setting in settings:
        to_beat = min((rank(outcomes)[0] for outcomes in trials.values()), default=inf)
        trials[setting] = progress.round(f"trial of {setting}", partial(trial, setting, to_beat))
    return min(trials, key=lambda setting: rank(trials[setting])), trials


def speedup(temper: dict, trl: dict) -> float:
    """Never overstates: a Temper run that hit the cap scores 0, and a TRL run that did counts as done there."""
    return trl["seconds"] / temper["seconds"] if temper["reached"] else 0.0


def race(runs: dict[str, Run], args: argparse.Namespace, progress: Progress) -> dict[str, object]:
    tuned = {
        side: tune(run, settings_of(side, args.trl_setting, args.device), args.tuning_seeds, progress)
        for side, run in runs.items()
    }

    def one_seed(number: int, seed: int) -> dict[str, object]:
        outcomes = {side: asdict(runs[side](tuned[side][0], seed, inf)) for side in in_turn(runs, number)}
        return {"seed": seed} | outcomes

    cases = [progress.round(f"seed {seed}", partial(one_seed, number, seed)) for number, seed in enumerate(args.seeds)]
    ours = [side for side in runs if side != "trl" and "trl" in runs]
    speedups = {side: spread(speedup(case[side], case["trl"]) for case in cases) for side in ours}
    return {
        "settings": {side: setting for side, (setting, _) in tuned.items()},
        "trials": {side: trials for side, (_, trials) in tuned.items() if trials},
        "cases": cases,
        "hit_step_cap": {side: [case["seed"] for case in cases if not case[side]["reached"]] for side in runs},
        **{key: {side: spread(case[side][key] for case in cases) for side in runs} for key in ("episodes", "seconds")},
        "speedups": speedups,
        "sao_ratio": speedups.get("sao", {}).get("median"),
        "ratio": speedups.get("grpo", {}).get("median"),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", nargs="+", default=["trl", "grpo", "sao"], help="default: trl grpo sao")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="default: 1 2 3")
    parser.add_argument("--tuning-seeds", type=int, nargs="+", default=[0], help="default: 0")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or an absolute path")
    parser.add_argument("--max-steps", type=int, default=100, help="the step cap of all sides (default: 100)")
    parser.add_argument(
        "--trl-micro-batch", type=int, choices=[8, 16, 32], default=32, help="episodes a pass (default: 32)"
    )
    parser.add_argument("--trl-setting", help="such as lr=8e-5,group=8,precision=fp32")
    parser.add_argument("--trl-python", help="an interpreter that has TRL, so that nothing is installed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")
    args = parser.parse_args()
    if len({*args.seeds, *args.tuning_seeds}) < len(args.seeds + args.tuning_seeds):
        parser.error("each seed may be given once: one that chooses the settings cannot also measure them")
    for side in args.sides:
        if side not in ("trl", "tuned-grpo", "tuned-sao") and side.partition(":")[0] not in ("grpo", "sao"):
            parser.error(f"there is no side {side!r}")
    return args


def main() -> None:
    args = parse_arguments()
    if "trl" in args.sides and not args.trl_python:
        environments.TRL.prepare()
    progress = Progress("learn", vars(args))
    with tempfile.TemporaryDirectory(prefix="temper-learn-") as scratch:
        task = make_task(Path(scratch) / "records", args.model, args.max_steps, args.device)
        runs = {
            side: partial(run_trl, task, args) if side == "trl" else partial(run_temper, task) for side in args.sides
        }
        result = race(runs, args, progress)
    about = {"machine": processes.describe_machine(), "peers": environments.TRL.pins, "options": vars(args)}
    print(json.dumps(about | {"resumed": progress.resumed} | result))
    progress.finish()


if __name__ == "__main__":
    main()
