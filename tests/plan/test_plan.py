import asyncio
import json
from functools import partial

import pytest

from benchmarks.workloads.published import GLM_5_2
from temper import api
from temper.errors import InputError
from temper.jobs.model import open_config
from temper.plan.flops import ModelFlops
from temper.plan.hardware import Hardware
from temper.plan.measure import measure
from temper.plan.simulation import Simulation, SimulationSetup
from temper.plan.timing import TrainingLoad
from temper.plan.workload import Workload
from temper.schedule.semaphore import ResizableSemaphore
from tests.support.projects import temper
from tests.support.virtual import CPU, VirtualEngine, act_out, now, run_virtually

LLAMA = {"model_type": "llama", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128}
LLAMA |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
LAYER = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 128 + 2 * 64
CORES = {"cpu": True, "devices": 2, "node_devices": 2, "memory_gb": 4, "tflops": 0.01, "bandwidth_gb_s": 1}


def config_file(folder, config):
    (folder / "model.json").write_text(json.dumps(config))
    return folder / "model.json"


@pytest.fixture
def llama(tmp_path):
    return config_file(tmp_path, LLAMA)


def test_a_tokens_work_is_what_paper_gives(llama):
    work = ModelFlops(open_config(llama).config)
    assert (work.token_flops, work.head, work.attention_flops(10)) == (2 * 4 * LAYER, 64_000, 4 * 4 * 64 * 10)
    assert work.attention_bytes(10) == 10 * 4 * 2 * 32 * 2
    assert work.weight_bytes(1) == work.weight_bytes(99) == 2 * (4 * LAYER + 64_000)


def test_a_ranks_memory_is_what_paper_gives(llama):
    result = api.plan(llama, ["algorithm.name=grpo"], hardware="h100", layout={"trainers": 4}, steps=range(1))
    parts, outside = result.best.trainer_memory.parts, 2 * 64_000 + 64
    assert parts["actor and its optimizer"] == 16 * (4 * LAYER + outside) // 4 and "critic" not in parts


@pytest.mark.parametrize(("precision", "each"), [("bf16", 2), ("8bit", 1 + 4 / 128)])
def test_sharded_lora_counts_the_frozen_actor_and_critic_as_the_forward_pass_reads_them(llama, precision, each):
    overrides, outside = ["lora.rank=1", "critic.layers=4", f"precision={precision}"], 2 * 64_000 + 64
    parts = api.plan(
        llama, overrides, hardware="h100", layout={"trainers": 4}, steps=range(1)
    ).best.trainer_memory.parts
    adapters = 4 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128))
    layers, unpacked = 4 * (each * (LAYER - 128) + 2 * 128), 2 * 2 * 128 * 64 * (precision == "8bit")
    assert parts["actor and its optimizer"] == (layers + 2 * outside + 16 * adapters) // 4 + unpacked
    assert parts["critic"] == (layers + 2 * 64_000 + 12 * 4 * 3 * (64 + 128)) // 4


class Linear:
    def step(self, decoding, context, prefill=0.0, prefill_context=0.0):
        return CPU.step + CPU.decode * decoding + CPU.prefill * prefill


async def played(traces, max_lag, concurrency, cache, steps):
    """The times at which steps of 8 episodes and 2 s end, with the engine's own scheduler and page pool."""
    engine, gate = VirtualEngine(cache), ResizableSemaphore(concurrency)
    finished, tasks, ends = asyncio.Queue(), [], []

    async def episode(trace):
        async with gate.acquire():
            await act_out(trace, engine)
        finished.put_nowait(trace)

    for count in [8 * (max_lag + 1), *[8] * (steps - 1)]:
        tasks += [asyncio.create_task(episode(next(traces))) for _ in range(count)]
        for _ in range(8):
            await finished.get()
        await asyncio.sleep(2)
        ends.append(now())
    return ends


@pytest.mark.parametrize(
    ("max_lag", "concurrency", "cache", "wait"),
    [(0, 8, 1 << 15, 2), (3, 32, 1 << 15, 2), (3, 32, 2048, 0), (3, 8, 2048, 0), (3, 32, 2048, 2)],
)
def test_the_simulation_agrees_with_an_engine_that_takes_each_step(max_lag, concurrency, cache, wait):
    workload = Workload(prompt_tokens=100, output_tokens=8, turns=4, observation_tokens=8, tool_seconds=wait)
    traces = workload.sample(1024, 100).traces
    ends = run_virtually(played(iter(traces), max_lag, concurrency, cache, 16))
    setup = SimulationSetup(8, max_lag, concurrency, 1, 0, cache, 128, 768, 64, lambda _: Linear(), lambda *_: 2.0)
    totals = Simulation(setup, ((trace, TrainingLoad(0, 0)) for trace in traces)).run(16)
    assert totals[16].seconds - totals[4].seconds == pytest.approx(ends[15] - ends[3], rel=0.12)


def test_rollout_alone_doubles_with_a_second_engine(llama):
    def rate(engines):
        layout, overrides = {"trainers": 0, "engines": engines}, [f"batch_size={32 * engines}", "max_lag=0"]
        return api.plan(llama, overrides, hardware=CORES, layout=layout, steps=range(1)).best.tokens_per_s

    assert rate(2) == pytest.approx(2 * rate(1), rel=0.01)


@pytest.mark.slow
def test_glm_at_full_size(tmp_path):
    glm = config_file(tmp_path, GLM_5_2)
    hardware, workload = {"base": "h200", "devices": 512}, {"prompt_tokens": 2000, "output_tokens": 4000}
    result = api.plan(
        glm,
        ["batch_size=512", "trainer.activation_checkpointing=true"],
        hardware=hardware,
        workload=workload,
        steps=range(2),
    )
    best = result.best
    assert (
        best.layout.devices <= 512 and best.fits and best.trainer_degrees.expert > 1 and "estimate" in result.notes[0]
    )
    ranks, experts = best.layout.engine_devices, 76 * 256 * 3 * 6144 * 2048  # With those of its MTP layer.
    assert best.engine_degrees.expert == ranks >= 16
    assert best.engine_memory.parts["weights"] == 2 * (experts + ranks * (753_329_940_480 - experts))
    with pytest.raises(
        InputError, match=r"no layout fits on 8 devices .* an engine needs 32 devices, and the trainer \d"
    ):
        api.plan(glm, hardware="h200")


def test_a_layout_that_does_not_fit_says_what_would_and_an_impossible_one_is_refused(llama):
    small = {"base": "h100", "memory_gb": 0.024}
    plan = partial(api.plan, llama, hardware=small, layout={"trainers": 2}, steps=range(1))
    assert any("fits only by recomputing" in note for note in plan().notes)
    notes = plan(["trainer.activation_checkpointing=false"]).notes
    assert any("The trainer does not fit" in note and "It would fit with" in note for note in notes)
    with pytest.raises(InputError, match=r"parallel\.expert is 2, but the model has no experts"):
        api.plan(llama, ["cluster.trainers=2", "parallel.expert=2"], hardware="h100")


def test_colocated_engines_sleep_while_the_trainer_works(llama):
    best = api.plan(llama, ["cluster.colocate=true", "max_lag=2"], hardware="h100", steps=range(4)).best
    assert best.layout.colocate and best.layout.trainers == best.layout.devices == 8
    assert best.trainer_busy > 0 and best.trainer_busy + best.engines_busy <= 1 + 1e-9


def test_a_recipe_gives_its_prompts_and_a_run_its_episodes(project):
    before = api.plan(project.recipe, hardware=CORES, layout={"one_process": True, "engine_devices": 2})
    assert before.best.tokens_per_s * before.best.step_seconds == pytest.approx(4 * 4)
    trained = sum(row["tokens/trained"] for row in project.train("rollout.max_new_tokens=30"))
    (project.folder / "train.jsonl").unlink()
    after = api.plan(project.out, hardware=CORES, steps=range(4))
    assert after.own.layout.one_process and after.own.tokens_per_s * after.own.step_seconds == pytest.approx(
        trained / 4
    )


def test_measuring_gives_figures_that_a_plan_takes(llama, set_threads):
    set_threads(2)
    hardware = measure(open_config(llama).config, seconds=0.001)
    assert hardware.cpu and hardware.devices == 2 and Hardware.model_validate(hardware.model_dump()) == hardware
    assert api.plan(llama, hardware=hardware, layout={"one_process": True}, steps=range(2)).best.fits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hardware": "h101"}, "one of a100, h100, h200"),
        ({"hardware": {"base": "h100", "tflop": 1}}, "did you mean tflops"),
        ({"hardware": CORES, "layout": {"engines": 2}}, "takes 3 devices"),
        ({"hardware": CORES, "workload": {"prompt_tokens": 5000}}, "fills the context"),
        ({"hardware": CORES, "workload": {"turns": 0}}, "turns: input should be greater"),
        ({"hardware": CORES, "overrides": ["schedule.prefill_engines=1"], "layout": {"engines": 1}}, "none of 1"),
    ],
)
def test_bad_input_is_named(llama, arguments, message):
    with pytest.raises(InputError, match=message):
        api.plan(llama, **arguments)


def test_the_command_reads_a_hardware_file(llama, tmp_path):
    (tmp_path / "gpus.toml").write_text('base = "a100"\nmemory_gb = 40\n')
    done = temper("plan", llama, "max_lag=2", "--hardware", tmp_path / "gpus.toml", "--devices", 2, "--json")
    result = json.loads(done.stdout)
    assert result["estimate"] and result["best"]["engine_memory"]["available"] == 36e9
    assert (result["best"]["layout"]["trainers"], result["best"]["concurrency"]) == (1, 96)
