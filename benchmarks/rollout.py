"""Rollout speed: Temper's engine against vLLM's CPU build and transformers, in output tokens per second.

Every sequence has 128 tokens out, sampled at temperature 1 with log-probs; prefill is timed, loading is not. The sides
take turns at each batch, and another goes first each time. Beside them stands what the model's matmuls alone allow.
Ends with one line of JSON whose `ratio` is the lowest Temper / vLLM over the cases with short prompts.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from peers import environments, processes, turns, vllm_settings
from peers.spread import in_turn, ratios
from transformers import AutoConfig

PEERS = Path(__file__).resolve().parent / "peers"
NEW_TOKENS = 128
SHORT_PROMPT = 64

Sides = dict[str, AbstractContextManager[turns.Work]]


class Case(NamedTuple):
    sequences: int
    prompt_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        return cls(*map(int, text.split("x")))


def vllm_sides(names: list[str], cases: list[Case], job: dict[str, Any]) -> Sides:
    most_sequences, longest_prompt = map(max, zip(*cases, strict=True))
    sides, job = {}, job | {"most_sequences": most_sequences, "longest_prompt": longest_prompt}
    for name in names:
        setting, label = vllm_settings.SETTINGS[name], f"vllm/{name}"
        setting.environment.prepare()
        command = [setting.environment.python, PEERS / "vllm_rollout.py"]
        sides[label] = turns.side(label, command, setting.variables(), dtype=setting.dtype, eager=setting.eager, **job)
    return sides


def make_sides(args: argparse.Namespace) -> Sides:
    job, sides = {"model": args.model, "new_tokens": NEW_TOKENS}, {}
    for path in (None, *args.also):
        name, variables = (f"temper/{path}", {"TEMPER_KERNELS": path}) if path else ("temper", {})
        command = [sys.executable, PEERS / "temper_rollout.py"]
        sides[name] = turns.side(name, command, processes.OWN_SIDE | variables, **job)
    sides |= vllm_sides(args.vllm, args.cases, job)
    if not args.no_transformers:
        command = [sys.executable, PEERS / "transformers_rollout.py"]
        dtype = "bfloat16" if processes.multiplies_bf16() else "float32"
        sides["transformers"] = turns.side("transformers", command, processes.allocator_variables(), dtype=dtype, **job)
    return sides


def time_case(case: Case, sides: dict[str, turns.Work], args: argparse.Namespace) -> dict[str, list[float]]:
    """Each side's rates, after a batch to warm up. Every prompt is new, so no prefix cache can help."""
    rng, vocabulary = random.Random(str(case)), range(AutoConfig.from_pretrained(args.model).vocab_size)
    rates = defaultdict(list)
    for number in range(1 + args.repetitions):
        batch = [rng.choices(vocabulary, k=case.prompt_tokens) for _ in range(case.sequences)]
        for name in in_turn(sides, number):
            answer = sides[name](batch)
            rates[name].append(answer["rate"])
            if "limit" in answer:
                rates[name.replace("temper", "matmuls")].append(answer["limit"])
        print(case, *(f"{name} {own[-1]:.1f}" for name, own in rates.items()), sep="; ", file=sys.stderr)
    return {name: own[1:] for name, own in rates.items()}


def summarize(case: Case, rates: dict[str, list[float]]) -> dict[str, Any]:
    """Ratios are taken within each round of turns. vLLM counts with the setting that leaves Temper the least."""

    def over(side: str) -> float:
        return ratios(rates["temper"], rates[side])["median"]

    best_vllm = min((side for side in rates if side.startswith("vllm/")), key=over)
    return case._asdict() | {
        "tokens_per_s": {side: round(median(own), 1) for side, own in rates.items()}
        | {"vllm": round(median(rates[best_vllm]), 1)},
        "best_vllm": best_vllm,
        "repetitions": {side: [round(rate, 1) for rate in own] for side, own in rates.items()},
        "share_of_limit": over("matmuls"),
        "ratios": ratios(rates["temper"], rates[best_vllm]),
        "ratio": over(best_vllm),
    }


def parse_arguments() -> argparse.Namespace:
    settings, cases = list(vllm_settings.SETTINGS), [Case(1, 64), Case(32, 64), Case(64, 64), Case(4, 2048)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--cases", nargs="+", type=Case.parse, default=cases, help="as SEQUENCESxPROMPT, such as 32x64")
    parser.add_argument("--repetitions", type=int, default=3, help="timed batches in each case (default: 3)")
    parser.add_argument("--vllm", nargs="+", choices=settings, default=settings, help="settings to try (default: all)")
    parser.add_argument("--also", nargs="+", default=[], help="more kernel paths to time Temper on, such as avx2")
    parser.add_argument("--no-transformers", action="store_true", help="leave out the slowest side")
    args = parser.parse_args()
    if args.repetitions < 1:
        parser.error("--repetitions must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        sides = {name: stack.enter_context(side) for name, side in make_sides(args).items()}
        cases = [summarize(case, time_case(case, sides, args)) for case in args.cases]
    result = {
        "machine": processes.describe_machine(),
        "model": args.model,
        "peers": [environments.VLLM.unresolved, f"transformers=={version('transformers')}"],
        "cases": cases,
        "ratio": min(case["ratio"] for case in [one for one in cases if one["prompt_tokens"] <= SHORT_PROMPT] or cases),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
