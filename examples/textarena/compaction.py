"""What compaction is worth: plays a run's held-out games again without it, in the same context and with the same seeds.

Usage: python compaction.py RUN EPISODES, where `temper eval RUN/final --suites RUN --output EPISODES` wrote the latter.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev

from temper import api


def games(file: Path) -> list[dict]:
    episodes = map(json.loads, file.read_text().splitlines())
    return [episode for episode in episodes if "eval/baseline" not in episode["metrics"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("episodes", type=Path, help="its held-out games, with compaction")
    args = parser.parse_args()
    compacted, file = games(args.episodes), args.run / "without-compaction.jsonl"
    api.evaluate(args.run / "final", args.run, {"compaction": {"max_compactions": 0}}, output=file)
    print(f"Compaction fired in {sum(game['compactions'] > 0 for game in compacted)} of {len(compacted)} games.")
    for name, measure in {"Reward": float, "Games won": lambda reward: reward == 1}.items():
        on, off = ([measure(game["reward"]) for game in own] for own in (compacted, games(file)))
        error = stdev(one - other for one, other in zip(on, off, strict=True)) / len(on) ** 0.5
        print(f"{name}: {fmean(on):.3f} with it and {fmean(off):.3f} without. The standard error is {error:.3f}.")


if __name__ == "__main__":
    main()
