"""What an engine needs of a GPU beyond its kernels: ranks with empty batches, a second thread, and the allocator."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import torch

from temper import kernels
from temper.engine.base import EngineConfig
from temper.engine.core import Engine
from temper.generation import Request
from temper.kernels import Role
from temper.kernels.gpu.tiles import launch
from temper.parallel.mesh import Mesh
from temper.parallel.ranks import ONE_RANK
from temper.run.build.models import load_drafter, load_model, open_model
from tests.gpu.test_runs import SMALL_GLM
from tests.support.models import GPU, add_parts, save_tiny
from tests.support.thread_ranks import on_thread_ranks


def test_a_rank_with_no_sequences_keeps_step_with_one_that_drafts(tmp_path):
    sizes = {"num_hidden_layers": 1, "index_topk_pattern": "F", "first_k_dense_replace": 0, "n_routed_experts": 2}
    sizes |= {"q_lora_rank": 8, "kv_lora_rank": 10}
    base = save_tiny(tmp_path / "base", "glm_moe_dsa", **SMALL_GLM | sizes)
    checkpoint = open_model(add_parts(base, tmp_path / "mtp", mtp=True))
    config = EngineConfig(cache_tokens=32, draft_steps=2, routing_replay=True)

    def sample(ranks):
        mesh = Mesh(world=ranks, tensor=ranks, expert=ranks)
        model = load_model(checkpoint, Role.FORWARD, GPU, mesh=mesh)
        engine = Engine(model, config, load_drafter(checkpoint, config, GPU, mesh), recorded=False, mesh=mesh)
        sequence = engine.add(Request([3, 4], 4)) if ranks.rank == 0 else None
        engine.step()
        return sequence and (sequence.output, [draft[:2] for draft in sequence.drafts])

    output, drafts = sample(ONE_RANK)
    assert len(drafts) == 2 and on_thread_ranks(sample, 2) == [(output, drafts), None]


def test_two_threads_are_never_inside_the_first_launch_of_one_kernel():
    meeting, met = threading.Barrier(2, timeout=0.3), []

    def load_and_run(*_, **__):
        with suppress(threading.BrokenBarrierError):
            met.append(meeting.wait())

    kernel, tensor = mock.MagicMock(fn=load_and_run), torch.empty(1, device=GPU)
    kernel.__getitem__.return_value = load_and_run
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: launch(kernel, [1], tensor), range(2)))
    assert meeting.broken and not met


def test_the_allocator_gets_expandable_segments_unless_the_user_has_set_it(monkeypatch):
    settings = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", settings.append)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:512")
    kernels.find_device("cuda")
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF")
    kernels.find_device("cuda")
    assert settings == ["expandable_segments:True"]
