"""Rollout speed: Temper's engine against vLLM's CPU build and transformers, in output tokens per second.

Every sequence has 128 tokens out, sampled at temperature 1 with log-probs; prefill is timed, loading is not. Beside
them stands what the model's matmuls alone allow. Ends with one line of JSON whose `ratio` is the lowest Temper / vLLM
over the cases with short prompts.
"""

import argparse
import json
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from peers import environments, processes, vllm_settings
from transformers import AutoConfig

PEERS = Path(__file__).resolve().parent / "peers"
NEW_TOKENS = 128
SHORT_PROMPT = 64

Batch = list[list[int]]


class Case(NamedTuple):
    sequences: int
    prompt_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        return cls(*map(int, text.split("x")))


def make_batches(model: str, cases: list[Case], repetitions: int) -> list[Batch]:
    """For each case, a warm-up and then the repetitions. Every prompt is new, so no prefix cache can help."""
    rng, vocabulary = random.Random(0), range(AutoConfig.from_pretrained(model).vocab_size)
    runs = [case for case in cases for _ in range(1 + repetitions)]
    return [[rng.choices(vocabulary, k=case.prompt_tokens) for _ in range(case.sequences)] for case in runs]


def time_temper_batch(model: str, batch: Batch, path: str | None) -> tuple[float, float]:
    """Also the rate that the matmuls alone allow, measured right after it."""
    from workloads.matmuls import rollout_seconds

    from temper import api, kernels  # in the child only, so that its threads end before a peer starts

    kernels.use_path(path or kernels.active_path())
    with tempfile.TemporaryDirectory() as scratch:
        prompts, outputs = Path(scratch, "prompts.jsonl"), Path(scratch, "outputs.jsonl")
        prompts.write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in batch))
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 1.0, "top_p": 1.0, "seed": 0, "ignore_eos": True}
        summary = api.generate(model, prompts, outputs, concurrency=len(batch), device="cpu", **sampling)
    assert summary.output_tokens == len(batch) * NEW_TOKENS
    least = rollout_seconds(model, len(batch), len(batch[0]), NEW_TOKENS)
    return summary.output_tokens / summary.seconds, summary.output_tokens / least


def time_temper(model: str, batches: list[Batch], path: str | None = None) -> tuple[list[float], list[float]]:
    print(f"Temper{f' on {path}' if path else ''}: starting", file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        rates, limits = zip(
            *(child.submit(time_temper_batch, model, batch, path).result() for batch in batches), strict=True
        )
    return list(rates), list(limits)


def time_vllm(name: str, job: dict[str, object]) -> list[float]:
    setting = vllm_settings.SETTINGS[name]
    setting.environment.prepare()
    command = [setting.environment.python, PEERS / "vllm_rollout.py"]
    job = job | {"eager": setting.eager, "dtype": setting.dtype}
    return processes.run_job(f"vLLM, {name}", command, job, setting.variables())


def time_transformers(job: dict[str, object]) -> list[float]:
    command = [sys.executable, PEERS / "transformers_rollout.py"]
    dtype = "bfloat16" if processes.multiplies_bf16() else "float32"
    return processes.run_job("transformers", command, job | {"dtype": dtype}, processes.allocator_variables())


def by_case(rates: list[float], cases: list[Case]) -> dict[Case, list[float]]:
    """Sorts one side's rates, in the order of `make_batches`, into cases and drops each case's warm-up."""
    each = len(rates) // len(cases)
    own = {case: rates[index * each + 1 : (index + 1) * each] for index, case in enumerate(cases)}
    print(", ".join(f"{median(r):.1f} tokens/s at {n}x{length}" for (n, length), r in own.items()), file=sys.stderr)
    return own


def summarize(case: Case, repetitions: dict[str, list[float]]) -> dict[str, Any]:
    """One case, in which vLLM is represented by whichever of its settings was fastest."""
    medians = {side: median(rates) for side, rates in repetitions.items()}
    best_vllm = max((side for side in medians if side.startswith("vllm/")), key=medians.__getitem__)
    rates = {side: rate for side, rate in medians.items() if not side.startswith("vllm/")} | {
        "vllm": medians[best_vllm]
    }
    return case._asdict() | {
        "tokens_per_s": {side: round(rate, 1) for side, rate in rates.items()},
        "best_vllm": best_vllm,
        "repetitions": {side: [round(rate, 1) for rate in each] for side, each in repetitions.items()},
        "share_of_limit": rates["temper"] / rates["matmuls"],
        "ratio": rates["temper"] / rates["vllm"],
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
    batches, sides = make_batches(args.model, args.cases, args.repetitions), {}
    job = {"model": args.model, "batches": batches, "new_tokens": NEW_TOKENS}
    for path in (None, *args.also):
        for name, rates in zip(("temper", "matmuls"), time_temper(args.model, batches, path), strict=True):
            sides[f"{name}/{path}" if path else name] = by_case(rates, args.cases)
    sides |= {f"vllm/{name}": by_case(time_vllm(name, job), args.cases) for name in args.vllm}
    if not args.no_transformers:
        sides["transformers"] = by_case(time_transformers(job), args.cases)
    cases = [summarize(case, {side: rates[case] for side, rates in sides.items()}) for case in args.cases]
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
