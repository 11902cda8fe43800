"""Time to learn the records task: Temper against TRL's GRPOTrainer, on the same data, reward and seed.

Each side trains until its training reward averages 0.85 over three consecutive steps of 32 episodes. Loading the
model is not timed. TRL goes on with whichever of its settings was fastest on the first seed. Temper runs twice: the
demo's SAO, and GRPO with TRL's setting. Ends with one line of JSON whose `ratio` is TRL's time over that of SAO, and
`grpo_ratio` over that of GRPO, each the median over seeds.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

import tomli_w
from peers import environments, processes, target

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "records"
TRL_SCRIPT = Path(__file__).resolve().parent / "peers" / "trl_learn.py"
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    """Where a run stood when it reached the target or, if it never did, at its last step."""

    reached: bool
    seconds: float
    episodes: int
    rewards: list[float]


def make_task(folder: Path) -> Path:
    shutil.copytree(EXAMPLE, folder)
    subprocess.run([sys.executable, folder / "make_data.py", folder], check=True)
    demo = tomllib.loads((folder / "recipe.toml").read_text())
    like_trl = {key: value for key, value in demo.items() if key != "critic"} | {
        "algorithm": {"name": "grpo"},
        "max_lag": 0,
    }
    for name, recipe in (("sao", demo), ("grpo", like_trl)):
        (folder / f"{name}.toml").write_text(tomli_w.dumps(recipe))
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


def train_to_target(
    label: str, command: processes.Command, out: Path, variables: dict[str, str], limit: float = inf
) -> Outcome:
    rewards: list[float] = []
    with processes.running(label, command, variables) as process:
        for row in follow(out / "metrics.jsonl", process):
            reward, seconds = row["reward/mean"], row["elapsed_s"]
            rewards.append(reward)
            print(f"{label}: step {row['step']}, {seconds:.0f} s, reward {reward:.2f}", file=sys.stderr)
            if target.reached(rewards) or seconds > limit:
                break
    if not target.reached(rewards):
        print(f"{label}: stopped without reaching the target", file=sys.stderr)
    return Outcome(target.reached(rewards), round(seconds, 2), int(row["episodes"]), [round(r, 3) for r in rewards])


def run_temper(task: Path, seed: int, steps: int, name: str, *overrides: str) -> Outcome:
    out = task / f"{name}-{seed}"
    command = [sys.executable, "-m", "temper", "train", task / f"{name}.toml", "--out", out]
    common = [f"seed={seed}", f"steps={steps}", "eval.enabled=false"]
    return train_to_target(f"Temper's {name}, seed {seed}", [*command, *common, *overrides], out, {})


def run_trl(task: Path, seed: int, args: argparse.Namespace, setting: str, limit: float) -> Outcome:
    out, (lr, group, precision) = task / f"trl-{seed}-{setting}", setting.split(",")
    model = tomllib.loads((task / "recipe.toml").read_text())["model"]
    command = [environments.TRL.python, TRL_SCRIPT, model, task, "--out", out, f"--seed={seed}"]
    options = [f"--steps={args.max_steps}", f"--micro-batch={args.trl_micro_batch}", f"--lr={lr}", f"--group={group}"]
    options.append(f"--precision={precision}")
    label = f"TRL at {setting}, seed {seed}"
    return train_to_target(label, command + options, out, processes.allocator_variables(), limit)


def run_seed(task: Path, seed: int, args: argparse.Namespace, settings: list[str]) -> dict[str, Any]:
    sao = run_temper(task, seed, args.max_steps, "sao", f"algorithm.lr={args.sao_lr}")
    tried: dict[str, Outcome] = {}
    for setting in settings:
        to_beat = min((outcome.seconds for outcome in tried.values() if outcome.reached), default=inf)
        tried[setting] = run_trl(task, seed, args, setting, to_beat)
    best = min(tried, key=lambda setting: (not tried[setting].reached, tried[setting].seconds))
    lr, group, _ = best.split(",")
    grpo = run_temper(task, seed, args.max_steps, "grpo", f"algorithm.lr={lr}", f"algorithm.group_size={group}")
    return {
        "seed": seed,
        "temper": asdict(sao),
        "temper_grpo": asdict(grpo),
        "trl": asdict(tried[best]),
        "trl_setting": best,
        "trl_lost": {setting: asdict(outcome) for setting, outcome in tried.items() if setting != best},
        "ratio": speedup(sao, tried[best]),
        "grpo_ratio": speedup(grpo, tried[best]),
    }


def speedup(temper: Outcome, trl: Outcome) -> float:
    """Never overstates: a Temper run that hit the cap scores 0, and a TRL run that did counts as done there."""
    return trl.seconds / temper.seconds if temper.reached else 0.0


def parse_arguments() -> argparse.Namespace:
    mixed, pure = ("autocast", ["8e-5,4,bf16"]) if processes.multiplies_bf16() else ("fp32", [])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--max-steps", type=int, default=100, help="the step cap of both sides (default: 100)")
    parser.add_argument(
        "--trl-micro-batch", type=int, choices=[4, 8, 16, 32], default=32, help="episodes a pass (default: 32)"
    )
    parser.add_argument(
        "--trl-settings",
        nargs="+",
        default=[f"8e-5,4,{mixed}", f"8e-5,8,{mixed}", f"4e-5,8,{mixed}", *pure],
        help="as LR,GROUP,PRECISION. Each is tried on the first seed, until it is slower than an earlier one",
    )
    parser.add_argument("--sao-lr", default="4e-5", help="default: 4e-5")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    environments.TRL.prepare()
    cases = []
    with tempfile.TemporaryDirectory(prefix="temper-learn-") as scratch:
        task = make_task(Path(scratch) / "records")
        settings = args.trl_settings
        for seed in dict.fromkeys(args.seeds):
            cases.append(run_seed(task, seed, args, settings))
            settings = [cases[-1]["trl_setting"]]
    result = {
        "machine": processes.describe_machine(),
        "peers": environments.TRL.pins,
        "max_steps": args.max_steps,
        "cases": cases,
        "hit_step_cap": not all(case[side]["reached"] for case in cases for side in ("temper", "temper_grpo", "trl")),
        "grpo_ratio": median(case["grpo_ratio"] for case in cases),
        "ratio": median(case["ratio"] for case in cases),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
