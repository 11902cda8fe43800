"""How long a report over 100,000 episodes takes to open in Chromium, against one over 100.

    make bench NAME=report                      # made-up episodes: a prompt of 70 tokens and a reply of 10
    make bench NAME=report ARGS="--like RUN"    # a real run's, repeated

It needs `make test`'s Playwright and Chromium. Each opening is in a new browser, and is timed from the request for the
file until it is read to its end and every chart in view is drawn. Then the episodes are listed, and filtered.
`ratio` is the 3 s that are allowed, over the median opening of the large report.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from playwright.sync_api import Playwright, sync_playwright

ALLOWED_S, BATCH = 3.0, 32
FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-quic"]
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND"
ALL_DRAWN = """() => {
  const plots = [...document.querySelectorAll(".plot")];
  const inView = plots.filter((plot) => plot.getBoundingClientRect().top < innerHeight);
  return document.readyState === "complete" && inView.length && inView.every((plot) => "drawn" in plot.dataset);
}"""
FIGURES = (
    *("reward/mean", "reward/std", "env/sums/reward/mean", "actor/entropy", "actor/grad_norm", "masked/share"),
    *("critic/explained_variance", "lag/mean", "lag/max", "length/mean", "length/max", "truncated/share"),
    *("tokens/per_s", "time/wait_s", "time/train_s", "time/push_s"),
)

Row = dict[str, Any]


def made_up_episodes(rng: random.Random) -> Iterator[Row]:
    """Words are drawn by Zipf's law, and no two prompts share more than chance gives."""
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(30_000)]
    while True:
        tokens = [int(len(words) ** rng.random()) for _ in range(80)]
        prompt, reply = (" ".join(words[token] for token in part) for part in (tokens[:70], tokens[70:]))
        segment = {"tokens": tokens, "action_mask": [0] * 70 + [1] * 10, "versions": [0] * 10, "masked": [0] * 10}
        segment |= {name: [round(rng.random(), 4) for _ in range(10)] for name in ("advantages", "values")}
        segment["logprobs"] = [-rng.expovariate(1) for _ in range(10)]
        transcript = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        outcome = {"env": "sums", "task": rng.randrange(10_000), "status": "finished", "reward": rng.randint(0, 1)}
        yield {"format": 1, "segments": [segment], "transcript": transcript, "turns": 1} | outcome


def made_up_metrics(rng: random.Random) -> Iterator[Row]:
    while True:
        yield {key: rng.random() for key in FIGURES} | {"time/step_s": 3.0}


def write_run(folder: Path, count: int, like: Path | None) -> None:
    def repeated(name: str) -> Iterator[Row]:
        return cycle(map(json.loads, (like / name).read_text().splitlines()))

    rng, steps = random.Random(0), -(-count // BATCH)
    recipe = {"model": "made-up", "algorithm": {"name": "sao"}, "env": [{"name": "sums"}]}
    recipe = json.loads((like / "run.json").read_text())["recipe"] if like else recipe
    folder.mkdir()
    (folder / "run.json").write_text(
        json.dumps({"format": 1, "recipe": recipe | {"steps": steps, "batch_size": BATCH}})
    )
    with (folder / "episodes.jsonl").open("w") as file:
        for number, episode in enumerate(islice(repeated("episodes.jsonl") if like else made_up_episodes(rng), count)):
            file.write(json.dumps(episode | {"step": 1 + number // BATCH}) + "\n")
    with (folder / "metrics.jsonl").open("w") as file:
        elapsed = 0.0
        for step, row in enumerate(islice(repeated("metrics.jsonl") if like else made_up_metrics(rng), steps), 1):
            elapsed += row["time/step_s"]
            file.write(json.dumps(row | {"step": step, "elapsed_s": elapsed, "episodes": step * BATCH}) + "\n")


def browse(playwright: Playwright, path: Path) -> dict[str, float]:
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    browser = playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, OFFLINE])
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.wait_for_timeout(2000)  # The browser is still starting.
    start = time.perf_counter()
    page.goto(path.as_uri(), wait_until="commit")
    page.wait_for_function(ALL_DRAWN)
    opened = time.perf_counter()
    page.evaluate("location.hash = 'episodes'")
    page.wait_for_function("() => document.querySelector('.episode h2')")
    listed = time.perf_counter()
    page.locator("[name=low]").fill("0.5")
    filtered = time.perf_counter()
    browser.close()
    return {"open_s": opened - start, "episodes_s": listed - opened, "filter_s": filtered - listed}


def measure(playwright: Playwright, folder: Path, count: int, like: Path | None, repeats: int) -> Row:
    write_run(folder, count, like)
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "temper", "report", folder, "--json"], stdout=subprocess.PIPE, check=True
    )
    result, writing = json.loads(done.stdout), time.perf_counter() - start
    trials = [browse(playwright, Path(result["path"])) for _ in range(repeats)]
    megabytes = {"log_mb": folder / "episodes.jsonl", "page_mb": Path(result["path"])}
    return {
        **{name: result[name] for name in ("episodes", "transcripts")},
        **{name: round(path.stat().st_size / 1e6, 1) for name, path in megabytes.items()},
        "write_s": round(writing, 2),
        **{name: round(statistics.median(trial[name] for trial in trials), 2) for name in trials[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--like", type=Path, metavar="RUN", help="repeat this run's episodes and metrics")
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments, cases = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        for name, count in ("small", 100), ("large", arguments.episodes):
            cases[name] = measure(playwright, Path(folder) / name, count, arguments.like, arguments.repeats)
            print(f"{name}: {cases[name]}", file=sys.stderr, flush=True)
    print(json.dumps({"cases": cases, "ratio": round(ALLOWED_S / cases["large"]["open_s"], 2)}))


if __name__ == "__main__":
    main()
