"""SAO against GRPO on long episodes with slow tools and compaction, and SAO's stability under lag, on small models.

docs/explanation/study.md has the method. Stop it at any time: the same command goes on. It writes results.json,
tables.md and curves.svg, and ends with one line of JSON whose `ratio` is GRPO's time to a fixed reward over SAO's.
To measure another version of Temper, give a new --out.
"""

import argparse
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TEMPER_THREADS": "1"}  # Read as the kernels load, here and in each job.

from peers import processes
from sao_study.arms import ARMS
from sao_study.curves import curves
from sao_study.plan import Plan, Run
from sao_study.results import as_json, collect
from sao_study.tables import headline, tables

from temper.errors import InputError, JobError

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = {
    "results.json": ROOT / "benchmarks/sao_study/results.json",
    "curves.svg": ROOT / "docs/explanation/study.svg",
}
STEP_UNIT = 25


def train(run: Run) -> str:
    logging.getLogger("temper").setLevel(logging.ERROR)  # Some arms are meant to go badly.
    start = time.process_time()
    run.train()
    return f"{run.arm}, {run.file.stem}: {time.process_time() - start:.0f} CPU-seconds"


def train_all(jobs: int, runs: Sequence[Run]) -> None:
    if not runs:
        return
    with get_context("spawn").Pool(min(jobs, len(runs))) as pool:
        for number, line in enumerate(pool.imap_unordered(train, runs), 1):
            print(f"{number}/{len(runs)} {line}", file=sys.stderr)


def report(plan: Plan) -> dict[str, object]:
    if not all(run.file.exists() for run in plan.search()) or not (results := collect(plan))["arms"]:
        raise InputError(f"{plan.out} has nothing to report: no run has finished, besides those that tune an arm")
    text = "\n\n".join(tables(results).values()) + "\n"
    for name, content in {"results.json": as_json(results), "tables.md": text, "curves.svg": curves(results)}.items():
        (plan.out / name).write_text(content)
    print(text, file=sys.stderr)
    return {"machine": processes.describe_machine(), **headline(results)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "horizon", help="default: runs/horizon")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on one core (default: 1)")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), metavar="ARM", help=", ".join(ARMS))
    parser.add_argument("--seeds", type=int, help="how many for each arm, up to 100 (default: 8, and 3 for some)")
    parser.add_argument("--steps", type=int, help="of each run (default: 100 on the maze, and 1000 on the lake)")
    parser.add_argument("--report-only", action="store_true", help="train nothing, and report the finished runs")
    parser.add_argument("--publish", action="store_true", help="replace the repository's results and curves")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if args.seeds is not None and not 1 <= args.seeds <= 100:
        parser.error("--seeds must be from 1 to 100")
    if args.steps is not None and (args.steps < STEP_UNIT or args.steps % STEP_UNIT):
        parser.error(f"--steps must be a positive multiple of {STEP_UNIT}")
    return args


def main() -> None:
    args = parse_arguments()
    plan = Plan(args.out.resolve(), [arm for arm in ARMS if arm in args.arms], args.steps, args.seeds)
    if not args.report_only:
        plan.carry_out(partial(train_all, args.jobs))
    summary = report(plan)
    for name, place in PUBLISHED.items() if args.publish else ():
        shutil.copyfile(plan.out / name, place)
    print(json.dumps(summary))


if __name__ == "__main__":
    try:
        main()
    except (InputError, JobError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from the last finished run.")
