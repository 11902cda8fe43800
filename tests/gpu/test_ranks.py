"""NCCL and the sharded trainer. FSDP2 cannot run on the simulated GPU, so without `--gpu` they use gloo on the CPU."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from temper import kernels
from temper.models.lora import LoraConfig
from temper.parallel.config import Degrees
from temper.parallel.mesh import ONE_DEVICE, Mesh, join_ranks
from temper.parallel.ranks import is_sharded, local
from temper.run.build.models import open_model
from temper.train.actor import Actor, build_policy
from temper.train.config import TrainerConfig
from temper.train.fsdp import shard_model
from temper.train.loss import sft_loss
from temper.train.optimizer import Optimizer, OptimizerConfig, param_groups
from temper.train.trainer import forward_backward
from tests.parallel.test_trainer import job
from tests.support.models import random_tokens, relative_error, save_divisible, text_segment
from tests.support.ranks import joined, train, train_on_ranks


@pytest.fixture(autouse=True)
def simulation(request, monkeypatch):
    """In place of the simulated GPU. None on a real one."""
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TEMPER_DEVICE", "cuda" if request.config.getoption("--gpu") else "cpu")
    return None if request.config.getoption("--gpu") else "gloo"


@pytest.fixture
def lone_rank():
    device = kernels.find_device()
    join_ranks(dist.HashStore(), 0, 1, device, timedelta(seconds=120))
    yield Mesh.create(Degrees(), device)
    dist.destroy_process_group()


def test_one_rank_runs_the_collectives_and_its_sharded_step_is_the_plain_one(tmp_path, lone_rank, monkeypatch):
    monkeypatch.setattr(kernels.cpu, "SUMS_IN_PLACE", True)  # As on a GPU.
    device, checkpoint = kernels.find_device(), open_model(save_divisible(tmp_path, "qwen3_moe"))
    for count in (3, 0):
        rows = torch.randn(count, 5, device=device).bfloat16().requires_grad_()
        (received := lone_rank.world.all_to_all(rows, [count], [count])).backward(2 * rows.detach())
        assert received.equal(rows) and rows.grad.equal(2 * rows)
    dist.all_reduce(on_host := torch.ones(2), group=lone_rank.world.group)
    assert on_host.tolist() == [1, 1]

    def step(lora, mesh):
        model, role = build_policy(checkpoint.config, lora)
        torch.manual_seed(0)
        adapters = {name: 0.05 * torch.randn(shape) for name, shape in model.shapes().items() if ".lora_" in name}
        if mesh is ONE_DEVICE:
            model.allocate(role, device).load(checkpoint.tensors, adapters)
        else:
            shard_model(model, role, checkpoint.tensors, adapters, mesh, device)
        actor, groups = Actor(model, TrainerConfig(micro_batch_tokens=50), 1.0, mesh), param_groups(model, 1e-3)
        assert all(is_sharded(group.parameter) == (mesh is lone_rank) for group in groups.values())
        segments = [text_segment(random_tokens(length, length)) for length in (70, 30)]  # The first is recomputed.
        before = forward_backward(actor, actor.pack(segments), sft_loss).logprobs
        grads = torch.cat([local(group.parameter.grad).flatten() for group in groups.values()])
        Optimizer("actor", groups, OptimizerConfig(), None, mesh.world).step(1.0)
        return before, grads, actor.logprobs(segments)

    for lora in (None, LoraConfig(rank=3, targets=("all-linear", "experts"))):
        (before, grads, after), expected = step(lora, lone_rank), step(lora, ONE_DEVICE)
        assert before.equal(expected[0]) and relative_error(grads, expected[1]) < 1e-3
        assert after.mean() > before.mean() and relative_error(after - before, expected[2] - before) < 0.1


@pytest.mark.parametrize("size", [2, 4])
def test_each_layout_resumes_one_devices_checkpoint_and_has_its_bits_and_gradients(tmp_path, sized, simulation, size):
    if size > sized(2, torch.cuda.device_count()):
        pytest.skip("tests/parallel has this on gloo" if simulation else f"there are fewer than {size} GPUs")
    together = {"expert": size, "context": size // 2, "tensor": 2}
    layouts = sized([together], [{}, {"expert": 2}, {"context": 2}, {"tensor": 2}, together])
    model, jobs, alone = save_divisible(tmp_path / "model", sized("qwen3_moe", "glm_moe_dsa")), {}, {}
    for method in sized(["expert lora"], ["sao", "expert lora"]):
        (saved := tmp_path / method).mkdir()
        train(**job(model, None, method), save=saved)  # After a step, the adapters have an effect.
        alone[method] = train(**job(model, None, method), restore=saved)
        jobs |= {(method, str(one)): job(model, None, method, size, one) | {"restore": saved} for one in layouts}
    for (method, layout), ranks in train_on_ranks(jobs, size, tmp_path).items():
        assert [rank["logprobs"] for rank in ranks] == [alone[method]["logprobs"]] * size, (method, layout)
        expected, actual = joined([alone[method]], "gradients"), joined(ranks, "gradients")
        errors = {name: relative_error(actual[name], grad) for name, grad in expected.items() if grad.norm() > 1e-6}
        assert len(errors) > 15 and max(errors.values()) < 0.03, (method, layout, max(errors, key=errors.get))
