"""vLLM's side of the rollout benchmark. Usage: vllm_rollout.py JOB.json RESULT.json"""

import json
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

Prompts = list[list[int]]


def time_batch(llm: LLM, prompts: Prompts, new_tokens: int) -> float:
    """Output tokens per second. `logprobs=0` asks for the sampled token's log-prob alone, the cheapest form."""
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=1.0, logprobs=0, detokenize=False)
    start = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert all(len(result.outputs[0].logprobs) == new_tokens for result in results)
    return len(prompts) * new_tokens / seconds


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    batches, new_tokens = job["batches"], job["new_tokens"]
    llm = LLM(
        job["model"],
        dtype=job["dtype"],
        max_model_len=max(len(batch[0]) for batch in batches) + new_tokens + 1,
        max_num_seqs=max(map(len, batches)),
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        disable_log_stats=True,
        enforce_eager=job.get("eager", False),
    )
    Path(sys.argv[2]).write_text(json.dumps([time_batch(llm, prompts, new_tokens) for prompts in batches]))


if __name__ == "__main__":
    main()
