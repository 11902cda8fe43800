"""The KL from the student to its teacher on held-out questions, before and after a run of recipe.toml.

Both students answer each question. Both are then compared with the teacher over the whole vocabulary, at every token of
the same replies. transformers computes this, so it also checks Temper.

Usage: python kl.py RUN [--questions N]
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM

from temper import api


@torch.no_grad()
def logprobs(model: torch.nn.Module, replies: list[dict]) -> torch.Tensor:
    """[the replies' tokens, vocab]"""
    logits = [
        model(torch.tensor([reply["tokens"][:-1]]), logits_to_keep=sum(reply["action_mask"])).logits[0]
        for reply in replies
    ]
    return torch.cat(logits).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--questions", type=int, default=12, help="at least 2 (default: 12)")
    args = parser.parse_args()
    if args.questions < 2:
        parser.error("--questions must be at least 2")
    recipe = json.loads((args.run / "run.json").read_text())["recipe"]
    first, final, episodes = recipe["model"], args.run / "final", args.run / "held-out-replies.jsonl"
    api.evaluate(final, args.run, {"temperature": 1}, baseline=first, limit=args.questions, output=episodes)
    by_question: dict[int, list[dict]] = {}
    for episode in map(json.loads, episodes.read_text().splitlines()):
        by_question.setdefault(episode["task"], []).extend(episode["segments"])

    names = recipe["env"][0]["teacher"], first, final
    teacher, *students = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    before, after = [], []
    for replies in by_question.values():
        target = logprobs(teacher, replies)
        for student, means in zip(students, (before, after), strict=True):
            own = logprobs(student, replies)
            means.append((own.exp() * (own - target)).sum(1).mean().item())
    error = stdev(new - old for old, new in zip(before, after, strict=True)) / len(before) ** 0.5
    print(f"Held-out KL for each token: before {fmean(before):.3f}, after {fmean(after):.3f}.")
    print(f"The change has a standard error of {error:.3f}, over {len(before)} questions.")


if __name__ == "__main__":
    main()
