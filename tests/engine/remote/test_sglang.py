"""The SGLang client against `temper serve`, where every token must be the one that the engine gives in process."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx
import numpy as np
import pytest

from temper.engine.remote import broadcast
from temper.engine.remote.connection import Refused
from temper.engine.remote.replica import RemoteEngine
from temper.engine.remote.servers.sglang import Sglang
from temper.errors import InputError, JobError
from temper.generation import Request, Sampling
from temper.run.build.models import open_model
from tests.support.models import make_engine, run
from tests.support.projects import save_word_model
from tests.support.remote import HEADERS, KEY_ENV, remote, rl_server, until

PROMPT = [3 + n % 17 for n in range(37)]


def local(folder, request, **engine):
    return run(make_engine(folder, **engine), [request])[0]


def drawn(output):
    sets = output.top_p_sets and list(map(zlib.decompress, output.top_p_sets))
    return output.tokens, output.logprobs, sets, output.routes, output.finish_reason


def weights_of(folder):
    return dict(open_model(folder).tensors)


def port_of(url):
    return int(url.rpartition(":")[2])


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=0.5, top_p=0.75), Sampling(top_k=4)])
def test_chunks_give_the_tokens_log_probs_and_top_p_sets_of_the_engine_itself(word_model, sampling):
    requests = [Request(PROMPT[: 5 + seed], 20, sampling, seed, frozenset({2, 7})) for seed in range(8)]
    requests += [Request(PROMPT, 20, sampling), Request(PROMPT, 20, Sampling(temperature=0)), Request([3] * 250, 20)]

    async def main():
        async with rl_server(word_model) as (_, url), remote(word_model, url, sampling, chunk_tokens=3) as engine:
            return await asyncio.gather(*map(engine.generate, requests))

    outputs = asyncio.run(main())
    assert list(map(drawn, outputs)) == list(map(drawn, run(make_engine(word_model), requests)))
    assert {output.finish_reason for output in outputs} == {"stop", "length"}


def test_a_stop_test_sees_each_token_once_and_the_rest_of_its_chunk_is_dropped(word_model):
    seen = []

    def stop_when(tokens):
        seen.append(tokens[-1])
        return len(tokens) == 6

    async def main():
        async with rl_server(word_model) as (_, url), remote(word_model, url, chunk_tokens=4) as engine:
            return await engine.generate(Request(PROMPT, 20, stop_when=stop_when))

    output, whole = asyncio.run(main()), local(word_model, Request(PROMPT, 6))
    assert (output.tokens, output.logprobs, output.finish_reason) == (whole.tokens, whole.logprobs, "stop")
    assert seen == whole.tokens


def test_the_server_ends_at_a_stop_string_and_the_request_goes_on_if_that_one_does_not_count(word_model):
    whole = local(word_model, Request(PROMPT, 200))

    async def main():
        async with rl_server(word_model) as (server, url), remote(word_model, url) as engine:
            core, mark = server.engine.engine, whole.tokens[50]
            before, text = core.sampled_tokens, server.model.tokenizer.decode([mark])
            request = Request(
                PROMPT, 200, stop_when=lambda out: len(out) > 50 and out[-1] == mark, stop_strings=(text,)
            )
            return await engine.generate(request), core.sampled_tokens - before

    output, sampled = asyncio.run(main())
    assert whole.tokens[50] in whole.tokens[:50]
    assert (output.tokens, output.finish_reason, sampled) == (whole.tokens[:51], "stop", 51)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_only_a_deterministic_sglang_gets_seeds_since_they_force_its_sorting_sampler(is_deterministic):
    info = {"dp_size": 1, "pp_size": 1, "tp_size": 1, "max_req_input_len": 99, "skip_tokenizer_init": True}
    server = AsyncMock(get=AsyncMock(return_value=info | {"enable_deterministic_inference": is_deterministic}))
    server.post.return_value = {"meta_info": {"finish_reason": {"type": "abort"}}}
    adapter = Sglang(server, "disk", None, None)
    asyncio.run(adapter.describe())
    asyncio.run(adapter.sample(Request(PROMPT, 4, Sampling(top_k=5), 7, stop_strings=("a",)), routes=False))
    sent = server.post.call_args.args[1]["sampling_params"]
    assert (sent["sampling_seed"], sent["stop"]) == (7 if is_deterministic else None, [])


def test_a_request_in_two_parts_has_each_route_once(tmp_path):
    model = save_word_model(tmp_path, family="glm4_moe", initializer_range=0.1)
    request = Request(PROMPT[:3], 4)

    async def main():
        async with (
            rl_server(model, routing_replay=True) as (_, url),
            remote(model, url, routes=True, chunk_tokens=2) as engine,
        ):
            return await engine.generate(request)

    output = asyncio.run(main())
    assert len(output.routes) == 6
    assert drawn(output) == drawn(local(model, request, routing_replay=True))


@pytest.mark.parametrize("expert", [-1, 1000])
def test_a_route_to_an_expert_that_the_model_lacks_is_refused(tmp_path, expert):
    config = open_model(save_word_model(tmp_path, family="glm4_moe")).config
    replica = SimpleNamespace(model=config, name="the server")
    experts = np.full((1, config.num_hidden_layers, config.experts.num_experts_per_tok), expert)
    with pytest.raises(Refused, match="not among the model's"):
        RemoteEngine._routes(replica, SimpleNamespace(experts=experts), 1)


@pytest.mark.parametrize("on_push", ["abort", "wait"])
def test_each_token_has_the_version_that_sampled_it(word_model, other_words, on_push):
    request = Request(PROMPT, 150)

    async def main():
        async with rl_server(word_model) as (server, url), remote(word_model, url, on_push=on_push) as engine:
            core, step = server.engine.engine, server.engine.engine.step
            before, weights = core.sampled_tokens, weights_of(other_words)
            core.step = lambda: step() if core.sampled_tokens < before + 5 else []  # Stalls after 5 tokens.
            running = asyncio.create_task(engine.generate(request))
            await until(lambda: core.sampled_tokens == before + 5)
            push = asyncio.create_task(engine.update_weights(weights, 7))
            await (push if on_push == "abort" else asyncio.sleep(0.05))
            core.step = step
            await push
            return await running

    output, old = asyncio.run(main()), 5 if on_push == "abort" else 150
    assert output.versions == [0] * old + [7] * (150 - old)
    assert output.logprobs[:old] == local(word_model, request).logprobs[:old]
    if on_push == "abort":
        rest = local(other_words, replace(request, prompt=PROMPT + output.tokens[:old], max_new_tokens=150 - old))
        assert output.logprobs[old:] == rest.logprobs


def test_no_cache_outlives_a_push_and_old_snapshots_are_pruned(word_model, other_words, tmp_path):
    request, stale = Request(PROMPT, 4), tmp_path / f"temper-weights-{socket.gethostname()}-0123abcd"
    stale.mkdir()
    (stale / "lock").touch()

    async def main():
        # The server starts with other weights than the run's.
        async with rl_server(other_words) as (_, url), remote(word_model, url, folder=tmp_path) as engine:
            outputs = [await engine.generate(request), await engine.generate(request)]
            await engine.update_weights(weights_of(other_words), 1)
            for version in (2, 3, 4):
                await engine.update_weights({}, version)
            assert sorted(path.name for path in tmp_path.glob("*/*")) == ["0", "3", "4", "lock"]
            return [*outputs, await engine.generate(request)]

    first, again, pushed = asyncio.run(main())
    assert [output.cached_tokens for output in (first, again, pushed)] == [0, 32, 0]
    assert drawn(again) == drawn(local(word_model, request))
    assert drawn(pushed) == drawn(local(other_words, request))
    assert not list(tmp_path.iterdir())


def test_a_lost_server_s_request_goes_on_and_it_comes_back_with_the_newest_weights(word_model, other_words):
    request = Request(PROMPT, 60)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            doomed = await stack.enter_async_context(contextlib.AsyncExitStack())
            server, url = await doomed.enter_async_context(rl_server(word_model))
            engine = await stack.enter_async_context(remote(word_model, url, chunk_tokens=4))
            await engine.update_weights(weights_of(other_words), 1)
            core, step, before = server.engine.engine, server.engine.engine.step, server.engine.engine.sampled_tokens
            core.step = lambda: step() if core.sampled_tokens < before + 10 else []
            running = asyncio.create_task(engine.generate(request))
            await until(lambda: core.sampled_tokens == before + 10)
            await doomed.aclose()
            async with rl_server(word_model, port_of(url)):
                return await running, engine.replacements

    output, replacements = asyncio.run(main())
    assert drawn(output) == drawn(local(other_words, request))
    assert (set(output.versions), replacements) == ({1}, 1)


def test_one_server_carries_the_run_while_another_is_away_and_none_ends_it(word_model):
    async def main():
        async with contextlib.AsyncExitStack() as first, contextlib.AsyncExitStack() as second:
            urls = [(await stack.enter_async_context(rl_server(word_model)))[1] for stack in (first, second)]
            async with remote(word_model, urls, wait_seconds=0.1) as engine:
                await first.aclose()
                await until(lambda: engine.stats()["engines"] == 1)
                await asyncio.sleep(0.3)
                assert len((await engine.generate(Request(PROMPT, 4))).tokens) == 4
                await second.aclose()
                with pytest.raises(JobError, match=r"did not answer within remote\.wait_seconds"):
                    await engine.generate(Request(PROMPT, 4))

    asyncio.run(main())


def test_weights_that_someone_else_loads_are_noticed_and_put_back(word_model, other_words):
    request = Request(PROMPT, 4)

    async def main():
        async with (
            rl_server(word_model) as (_, url),
            remote(word_model, url, heartbeat_seconds=60) as engine,
            httpx.AsyncClient(base_url=url, headers=HEADERS, trust_env=False) as other,
        ):
            body = {"model_path": str(other_words), "weight_version": "theirs"}
            (await other.post("/update_weights_from_disk", json=body)).raise_for_status()
            return await engine.generate(request)

    assert drawn(asyncio.run(main())) == drawn(local(word_model, request))


def test_what_cannot_work_is_refused_at_the_start(word_model, tmp_path):
    async def main():
        async with rl_server(word_model) as (_, url):
            for model, settings, told in [
                (word_model, {"api_key_env": None}, "remote.api_key_env"),
                (word_model, {"kind": "vllm"}, "VLLM_SERVER_DEV_MODE=1"),
                (word_model, {"folder": tmp_path, "server_folder": "/nowhere"}, "is not a folder on the server"),
                (word_model, {"weights": "nccl"}, "need a GPU"),
                (word_model, {"routes": True}, "needs experts"),
                (save_word_model(tmp_path / "qwen", family="qwen3"), {}, "serves a llama"),
                (save_word_model(tmp_path / "deep", num_hidden_layers=3), {}, "num_hidden_layers differs"),
            ]:
                with pytest.raises(InputError, match=told):
                    async with remote(model, url, **settings):
                        pass
        with pytest.raises(InputError, match=f"SGLang at {url} did not answer"):
            async with remote(word_model, url, wait_seconds=0):
                pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: False)
        asyncio.run(main())


def test_weights_travel_by_broadcast_to_another_process(word_model, other_words, monkeypatch):
    monkeypatch.setattr(broadcast, "BUCKET_BYTES", 20_000)
    request = Request(PROMPT, 8)

    async def main(url):
        async with remote(word_model, url, weights="gloo") as engine:
            first = await engine.generate(request)
            await engine.update_weights(weights_of(other_words), 1)
            return first, await engine.generate(request)

    command = [sys.executable, "-m", "temper", "serve", other_words, "--port=0", "--json", f"--rl-key-env={KEY_ENV}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            runs = [asyncio.run(main(url)) for _ in range(2)]
        finally:
            server.terminate()
    for outputs in runs:
        assert list(map(drawn, outputs)) == [drawn(local(folder, request)) for folder in (word_model, other_words)]


def test_buckets_hold_every_tensor_once_and_keep_a_layer_s_attention_together(glm):
    weights = weights_of(glm)
    found = list(broadcast.whole_tensors({name: one.shape for name, one in weights.items()}, 1))
    assert sorted(name for bucket in found for name in bucket) == sorted(weights)
    assert sum(any(".self_attn." in name for name in bucket) for bucket in found) == 4
