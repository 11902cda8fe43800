"""Time to learn the records task: Temper against TRL's GRPOTrainer, on the same data, reward and seed.

Each side trains until its training reward averages 0.85 over three consecutive steps of 32 episodes. Loading the
model is not timed. TRL goes on with whichever of its settings was fastest on the first seed.
Ends with one line of JSON whose `ratio` is TRL's time over Temper's, the median over seeds.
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
from pathlib import Path
from statistics import median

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


def train_to_target(label: str, command: processes.Command, out: Path, variables: dict[str, str]) -> Outcome:
    rewards: list[float] = []
    with processes.running(label, command, variables) as process:
        for row in follow(out / "metrics.jsonl", process):
            reward, seconds = row["reward/mean"], row["elapsed_s"]
            rewards.append(reward)
            print(f"{label}: step {row['step']}, {seconds:.0f} s, reward {reward:.2f}", file=sys.stderr)
            if target.reached(rewards):
                break
    if not target.reached(rewards):
        print(f"{label}: hit the step cap without reaching the target", file=sys.stderr)
    return Outcome(target.reached(rewards), round(seconds, 2), int(row["episodes"]), [round(r, 3) for r in rewards])


def run_temper(task: Path, seed: int, steps: int) -> Outcome:
    out = task / f"temper-{seed}"
    command = [sys.executable, "-m", "temper", "train", task / "recipe.toml", "--out", out]
    overrides = [f"seed={seed}", f"steps={steps}", "eval.enabled=false"]
    return train_to_target(f"Temper, seed {seed}", command + overrides, out, {})


def run_trl(task: Path, seed: int, steps: int, micro_batch: int, setting: str) -> Outcome:
    out, (lr, group) = task / f"trl-{seed}-{setting}", setting.split("x")
    model = tomllib.loads((task / "recipe.toml").read_text())["model"]
    command = [environments.TRL.python, TRL_SCRIPT, model, task, "--out", out]
    options = [f"--seed={seed}", f"--steps={steps}", f"--micro-batch={micro_batch}", f"--lr={lr}", f"--group={group}"]
    return train_to_target(f"TRL at {setting}, seed {seed}", command + options, out, processes.allocator_variables())


def speedup(temper: Outcome, trl: Outcome) -> float:
    """Never overstates: a Temper run that hit the cap scores 0, and a TRL run that did counts as done there."""
    return trl.seconds / temper.seconds if temper.reached else 0.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--max-steps", type=int, default=100, help="the step cap of both sides (default: 100)")
    parser.add_argument(
        "--trl-micro-batch", type=int, choices=[4, 8, 16, 32], default=32, help="episodes a pass (default: 32)"
    )
    parser.add_argument(
        "--trl-settings",
        nargs="+",
        default=["2e-5x8", "4e-5x8", "2e-5x4"],
        help="as LRxGROUP. Each is tried on the first seed",
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    environments.TRL.prepare()
    cases = []
    with tempfile.TemporaryDirectory(prefix="temper-learn-") as scratch:
        task = make_task(Path(scratch) / "records")
        settings = args.trl_settings
        for seed in dict.fromkeys(args.seeds):
            temper = run_temper(task, seed, args.max_steps)
            tried = {
                setting: run_trl(task, seed, args.max_steps, args.trl_micro_batch, setting) for setting in settings
            }
            settings = [min(tried, key=lambda setting: (not tried[setting].reached, tried[setting].seconds))]
            trl, times = tried[settings[0]], {setting: outcome.seconds for setting, outcome in tried.items()}
            case = {"seed": seed, "temper": asdict(temper), "trl": asdict(trl), "trl_seconds_by_setting": times}
            cases.append(case | {"ratio": speedup(temper, trl)})
    result = {
        "machine": processes.describe_machine(),
        "peers": environments.TRL.pins,
        "max_steps": args.max_steps,
        "cases": cases,
        "hit_step_cap": not all(case[side]["reached"] for case in cases for side in ("temper", "trl")),
        "ratio": median(case["ratio"] for case in cases),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
