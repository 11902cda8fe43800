"""vLLM's side of the rollout benchmark."""

import time
from functools import partial

from serving_turns import serve
from vllm import LLM, SamplingParams

Prompts = list[list[int]]


def time_batch(llm: LLM, prompts: Prompts, new_tokens: int) -> dict[str, float]:
    """Output tokens per second. `logprobs=0` asks for the sampled token's log-prob alone, the cheapest form."""
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=1.0, logprobs=0, detokenize=False)
    start = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert all(len(result.outputs[0].logprobs) == new_tokens for result in results)
    return {"rate": len(prompts) * new_tokens / seconds}


def load(model, new_tokens, longest_prompt, most_sequences, dtype, eager):
    llm = LLM(
        model,
        dtype=dtype,
        max_model_len=longest_prompt + new_tokens + 1,
        max_num_seqs=most_sequences,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        disable_log_stats=True,
        enforce_eager=eager,
    )
    return partial(time_batch, llm, new_tokens=new_tokens)


if __name__ == "__main__":
    serve(load)
