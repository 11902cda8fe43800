"""What `precision = "8bit"` costs in loss on a text, and what it gains in rollout speed.

The loss is the trainer's, on consecutive windows from the middle of the text. Rollout is timed as in `rollout.py`: 64
tokens in and 128 out, with the sides in turns. Ends with one line of JSON, in which each `over` is the 8-bit rate over
another side's: the median, the least and the most of the rounds.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

from peers import environments, processes, turns, vllm_settings
from peers.spread import ratios
from rollout import NEW_TOKENS, PEERS, Case, Sides, time_case, vllm_sides
from transformers import AutoTokenizer

from temper import api

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PRECISIONS = "bf16", "8bit"
WINDOW = 1024


def compare_losses(model: str, text: str, tokens: int) -> dict[str, Any]:
    ids = AutoTokenizer.from_pretrained(model)(text[len(text) // 2 :][: 20 * tokens], verbose=False).input_ids[:tokens]
    windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        rows, scored = Path(scratch, "rows.jsonl"), Path(scratch, "scored.jsonl")
        rows.write_text("".join(json.dumps({"prompt_ids": one[:1], "output_ids": one[1:]}) + "\n" for one in windows))
        for precision in PRECISIONS:
            api.score(model, rows, scored, precision=precision)
            scores[precision] = [json.loads(line)["logprobs"] for line in scored.read_text().splitlines()]
    flat = {precision: [logprob for window in own for logprob in window] for precision, own in scores.items()}
    losses = {precision: -fmean(own) for precision, own in flat.items()}
    by_window = [fmean(narrow) / fmean(wide) - 1 for wide, narrow in zip(*scores.values(), strict=True)]
    result = {"model": model, "tokens": len(flat["bf16"]), "loss": losses, "rise": losses["8bit"] / losses["bf16"] - 1}
    result["rise_by_window"] = [min(by_window), max(by_window)]
    result["mean_abs_logprob_gap"] = fmean(abs(a - b) for a, b in zip(*flat.values(), strict=True))
    print(result, file=sys.stderr)
    return result


def make_sides(args: argparse.Namespace) -> Sides:
    job, command = {"model": args.model, "new_tokens": NEW_TOKENS}, [sys.executable, PEERS / "temper_rollout.py"]
    sides = {
        one: turns.side(one, command, processes.OWN_SIDE, precision=one, with_limit=False, **job) for one in PRECISIONS
    }
    sides |= vllm_sides(args.vllm, args.cases, job)
    if args.llama_cpp:
        environments.GGUF.prepare()
        command = [environments.GGUF.python, PEERS / "llama_cpp_rollout.py"]
        sides["llama.cpp"] = turns.side("llama.cpp", command, {}, program=str(args.llama_cpp.resolve()), **job)
    return sides


def summarize(case: Case, rates: dict[str, list[float]]) -> dict[str, Any]:
    return case._asdict() | {
        "tokens_per_s": {side: round(median(own), 1) for side, own in rates.items()},
        "over": {side: ratios(rates["8bit"], own) for side, own in rates.items() if side != "8bit"},
    }


def parse_arguments() -> argparse.Namespace:
    parser, cases = argparse.ArgumentParser(description=__doc__), [Case(1, 64), Case(32, 64)]
    parser.add_argument("--text", type=Path, help="a UTF-8 text; without one, no loss is measured")
    parser.add_argument("--tokens", type=int, default=8192, help="of the text (default: 8192)")
    parser.add_argument("--loss-models", nargs="+", default=MODELS, help="hub names or folders")
    parser.add_argument("--model", default=MODELS[0], help="the model whose rollout is timed")
    parser.add_argument("--cases", nargs="*", type=Case.parse, default=cases, help="such as 32x64; none for no rollout")
    parser.add_argument("--repetitions", type=int, default=5, help="timed batches in each case (default: 5)")
    parser.add_argument("--vllm", nargs="+", choices=list(vllm_settings.SETTINGS), default=[], help="settings to race")
    parser.add_argument("--llama-cpp", type=Path, help="the path of llama-batched-bench, to race its Q8_0")
    args = parser.parse_args()
    if args.repetitions < 1 or args.tokens < 2:
        parser.error("--repetitions must be at least 1, and --tokens at least 2")
    for path in filter(None, (args.text, args.llama_cpp)):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    return args


def main() -> None:
    args, cases = parse_arguments(), []
    text = args.text.read_text(encoding="utf-8") if args.text else ""
    losses = [compare_losses(model, text, args.tokens) for model in args.loss_models if text]
    if args.cases:
        with ExitStack() as stack:
            sides = {name: stack.enter_context(side) for name, side in make_sides(args).items()}
            cases = [summarize(case, time_case(case, sides, args)) for case in args.cases]
    print(json.dumps({"machine": processes.describe_machine(), "losses": losses, "model": args.model, "cases": cases}))


if __name__ == "__main__":
    main()
