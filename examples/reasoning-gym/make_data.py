"""Writes sums and differences from chain_sum, a set of reasoning-gym (Stojanovski et al. 2025, Apache 2.0).

Usage: python make_data.py [FOLDER]
"""

import argparse
import json
import random
from pathlib import Path

import reasoning_gym

DRAWS, HELD_OUT = 4000, 300
SIZE = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 2}
"""The default is up to 6 terms of 4 digits, of which a model of 135M parameters gets next to none."""


def main() -> None:
    parser = argparse.ArgumentParser(description="Write train.jsonl and eval.jsonl, which share no question.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent, help="default: beside this file")
    folder, puzzles = parser.parse_args().folder, reasoning_gym.create_dataset("chain_sum", seed=0, size=DRAWS, **SIZE)
    answers = {puzzle["question"]: puzzle["answer"] for puzzle in puzzles}
    lines = [json.dumps({"prompt": question, "answer": answer}) + "\n" for question, answer in sorted(answers.items())]
    random.Random(0).shuffle(lines)
    (folder / "eval.jsonl").write_text("".join(lines[:HELD_OUT]))
    (folder / "train.jsonl").write_text("".join(lines[HELD_OUT:]))


if __name__ == "__main__":
    main()
