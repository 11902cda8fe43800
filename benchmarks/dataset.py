"""What a million rows add to the start of a run, in each format, against a hundred rows.

Each side is `temper train` for one step of a tiny random Llama, timed from the process's start until its first row of
metrics. Memory is the process's peak resident size. `ratio` is the lowest of 15 s over the added time and 500 MB over
the added memory, so 1 or more meets both targets in every format.
"""

import argparse
import csv
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from peers import processes

TARGET_SECONDS, TARGET_MB = 15, 500
FORMATS = ("jsonl", "csv", "parquet", "jsonl.gz", "csv.gz", "json")
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }}\n{% endfor %}{{ 'assistant :' if add_generation_prompt }}"
)
RECIPE = """
model = "model"
steps = 1
batch_size = 8
rollout.max_new_tokens = 4
env = { data = "%s", reward = "exact", chat = true }
"""


def make_model(folder: Path) -> None:
    from workloads.models import random_llama

    (random_llama(folder, layers=2, width=96, vocab=1024) / "chat_template.jinja").write_text(TEMPLATE)


def rows(count: int, words: int) -> Iterator[dict[str, str]]:
    """Every prompt differs. Each is made of two of a thousand passages, which is quick to write."""
    rng = random.Random(0)
    passages = [" ".join(f"w{rng.randrange(900)}" for _ in range(words // 2)) for _ in range(1000)]
    for number in range(count):
        prompt = f'{passages[number % 1000]}, "{number}": {passages[number // 1000 % 1000]}?'
        yield {"prompt": prompt, "answer": f"{number % 1000:03}", "topic": f"topic {number % 7}"}


def write(path: Path, count: int, words: int) -> None:
    made = rows(count, words)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        batches = iter(lambda: list(islice(made, 50_000)), [])
        table = pyarrow.concat_tables(map(pyarrow.Table.from_pylist, batches))
        pyarrow.parquet.write_table(table, path, row_group_size=count)  # One group is the hardest to read in pieces.
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        write_text(file, path.name.split(".")[1], made)


def write_text(file: IO[str], kind: str, made: Iterator[dict[str, str]]) -> None:
    if kind == "csv":
        csv.writer(file).writerow(["prompt", "answer", "topic"])
        csv.writer(file).writerows(row.values() for row in made)
    elif kind == "json":
        file.writelines(f"{',' if number else '['}\n{json.dumps(row)}" for number, row in enumerate(made))
        file.write("\n]\n")
    else:
        file.writelines(json.dumps(row) + "\n" for row in made)


def apart(function: str, *arguments: object) -> None:
    """A child's peak memory starts from its parent's, so this process must stay small."""
    program = f"import dataset, pathlib; dataset.{function}(pathlib.Path({str(arguments[0])!r}), *{arguments[1:]!r})"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def start(folder: Path, kind: str, count: int, words: int) -> dict[str, float]:
    data, out, recipe = folder / f"rows-{count}.{kind}", folder / f"run-{count}-{kind}", folder / "recipe.toml"
    apart("write", data, count, words)
    recipe.write_text(RECIPE % data.name)
    metrics, began, seconds = out / "metrics.jsonl", time.perf_counter(), None
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "temper", "train", recipe, "--out", out], stdout=log, stderr=log
        )
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.02)
            if seconds is None and metrics.exists() and metrics.stat().st_size:
                seconds = time.perf_counter() - began
        process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}{data.name} failed with status {process.returncode}.")
    figures = {
        "seconds": round(seconds or time.perf_counter() - began, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * 1024 / 1e6),
        "file_mb": round(data.stat().st_size / 1e6),
    }
    data.unlink()
    print(f"{data.name}: {figures}", file=sys.stderr)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="default: all")
    parser.add_argument("--rows", type=int, default=1_000_000, help="default: 1,000,000")
    parser.add_argument("--words", type=int, default=50, help="in a prompt, at 5 bytes each (default: 50)")
    args = parser.parse_args()
    cases = []
    with tempfile.TemporaryDirectory(prefix="temper-dataset-") as scratch:
        apart("make_model", Path(scratch, "model"))
        for kind in dict.fromkeys(args.formats):
            small, large = (start(Path(scratch), kind, count, args.words) for count in (100, args.rows))
            seconds, megabytes = round(large["seconds"] - small["seconds"], 1), large["peak_mb"] - small["peak_mb"]
            ratio = round(min(TARGET_SECONDS / max(seconds, 0.1), TARGET_MB / max(megabytes, 1)), 2)
            added = {"added_seconds": seconds, "added_mb": megabytes}
            cases.append({"format": kind, "small": small, "large": large, **added, "ratio": ratio})
    result = {"machine": processes.describe_machine(), "rows": args.rows, "words": args.words, "cases": cases}
    print(json.dumps(result | {"ratio": min(case["ratio"] for case in cases)}))


if __name__ == "__main__":
    main()
