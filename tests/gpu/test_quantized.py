"""The 8-bit Triton kernels against their rule in torch, and an FP8 checkpoint from loading to its export."""

import json

import pytest
import torch
from safetensors.torch import load_file

from temper import kernels
from temper.engine.base import EngineConfig
from temper.episode import Segment
from temper.generation import Request
from temper.kernels import Experts, Matrix, Role, gpu
from temper.kernels.metadata import FP8
from temper.kernels.quantization import Quantization
from temper.models.lora import LoraConfig, attach
from temper.parallel.ranks import ONE_RANK
from temper.run.build.models import load_engine, load_model, open_model
from temper.train.actor import Actor
from temper.train.config import TrainerConfig
from temper.train.export import export_policy
from tests.gpu.test_runs import SMALL, SMALL_GLM
from tests.kernels.test_int8 import uneven
from tests.support.models import GPU, random_tokens, reference, relative_error, run, save_as_fp8, save_tiny
from tests.support.projects import Project, save_word_model


@pytest.fixture(params=[torch.int8, FP8], ids=["int8", "fp8"])
def dtype(request, monkeypatch):
    if request.param is FP8 and gpu.eight_bit_dtype(GPU) is not FP8:
        pytest.skip("this GPU has no FP8")
    monkeypatch.setattr(gpu, "eight_bit_dtype", lambda _: request.param)
    return request.param


def exact(x, dtype):
    """The values that a matrix's codes and scales stand for, in fp64."""
    blocks, largest = [], torch.tensor(448.0 if dtype is FP8 else 127.0)
    for block in x.detach().cpu().bfloat16().float().split(128, 1):
        peak = block.abs().amax(1, keepdim=True)
        scaled = (block * (largest / peak)).nan_to_num()
        blocks.append((scaled.to(FP8) if dtype is FP8 else scaled.round()).double() * (peak / largest).double())
    return torch.cat(blocks, 1)


def loaded(weight, values, role=Role.FROZEN):
    weight.allocate(role, GPU)
    weight.load(dict(zip(weight.parts, values.split(list(weight.parts.values())), strict=True)))
    return weight


def quantized(weight, values, role=Role.FROZEN):
    weight.quantization = Quantization()
    return loaded(weight, values, role)


def each_tile(monkeypatch):
    for tiling in gpu.quantized.usable_tiles(GPU):
        monkeypatch.setattr(gpu.quantized, "_tiling", lambda *_, tiling=tiling: tiling)
        yield tiling


def test_a_product_follows_the_rule_and_a_row_has_the_same_bits_alone(dtype, sized, monkeypatch):
    rows, outputs, inputs = sized((19, 37, 150), (3000, 1031, 2100))
    x, values = uneven(rows, inputs, 0).bfloat16().to(GPU).requires_grad_(), uneven(outputs, inputs, 1)
    weight, dy = quantized(Matrix({"a": 5, "b": outputs - 5}, inputs), values), uneven(rows, outputs, 2).bfloat16()
    together, left, right = kernels.linear(x, weight, fp32=True), exact(x, dtype), exact(values, dtype)
    tolerance = sized(1e-6, 1e-3 if dtype is FP8 else 1e-6)  # Hopper keeps about 14 bits of a block's sum.
    assert ((together.detach().cpu() - left @ right.T).abs() <= tolerance * (left.abs() @ right.abs().T)).all()
    together.backward(dy.float().to(GPU))
    assert relative_error(x.grad.cpu(), dy.double() @ right) < 5e-3
    with torch.no_grad():
        assert kernels.linear(x[17:18], weight, fp32=True).equal(together[17:18])
        ids = torch.tensor([36, 0, 36], dtype=torch.int32)
        assert kernels.embed(ids.to(GPU), weight).cpu().equal(right[ids].float().bfloat16().float())
        gpu.quantize([values], on_host := torch.empty_like(weight.packed(), device="cpu"))
        assert gpu.linear(x[17:18], on_host.to(GPU), outputs, None, None, torch.float32).equal(together[17:18])
        faulty = torch.ones(3, inputs)
        faulty[1, 140], faulty[2, 3] = torch.nan, torch.inf
        is_nan = kernels.linear(faulty.bfloat16().to(GPU), weight).isnan().cpu()
        assert is_nan[1:].all() and not is_nan[0].any()
        for _ in each_tile(monkeypatch):
            assert kernels.linear(x, weight, fp32=True).equal(together)


@pytest.mark.parametrize("role", [Role.FROZEN, Role.TRAINED])  # One packs an expert at a time, and one all at once.
def test_experts_follow_the_rule_and_their_adapters_stay_bf16(dtype, sized, role, monkeypatch):
    tokens, outputs, inputs = sized((4, 21, 130), (3000, 520, 1100))
    x, values = uneven(tokens, inputs, 0).bfloat16().to(GPU).requires_grad_(), uneven(3 * outputs, inputs, 1)
    experts = quantized(Experts({f"experts.{n}.down_proj.weight": outputs for n in range(3)}, inputs, 3), values, role)
    attach([experts], LoraConfig(rank=3, alpha=3, targets=("experts",)))
    down, up = uneven(9, inputs, 2).bfloat16(), uneven(3 * outputs, 3, 3).bfloat16()
    loaded(experts.adapter.down, down), loaded(experts.adapter.up, up)
    ids = (torch.arange(2 * tokens, dtype=torch.int32) * 5 % 3).view(tokens, 2)
    actual = kernels.grouped_linear(x, experts.stack, ids.to(GPU), experts.adapter)
    rows, chosen, each = x.detach().cpu().repeat_interleave(2, 0), ids.flatten(), torch.arange(2 * tokens)
    low = (rows.double() @ down.double().T).view(-1, 3, 3)[each, chosen].bfloat16().double()
    right, ups, downs = exact(values, dtype), up.double().view(3, outputs, 3), down.double().view(3, 3, inputs)
    expected = (exact(rows, dtype) @ right.T + low @ up.double().T).view(-1, 3, outputs)[each, chosen]
    assert relative_error(actual.detach().cpu(), expected) < 4e-3
    actual.sum().backward()
    by_expert = (right.view(3, outputs, inputs) + ups @ downs).sum(1)
    assert relative_error(x.grad.cpu(), by_expert[ids].sum(1)) < 1e-2
    for _ in each_tile(monkeypatch) if role is Role.FROZEN else ():
        assert kernels.grouped_linear(x, experts.stack, ids.to(GPU), experts.adapter).equal(actual)


def test_an_fp8_checkpoint_runs_on_its_own_codes_and_is_saved_as_it_was_measured(tmp_path):
    if gpu.eight_bit_dtype(GPU) is not FP8:
        pytest.skip("this GPU has no FP8")
    sizes = SMALL_GLM | {"num_hidden_layers": 1, "index_topk_pattern": "F", "first_k_dense_replace": 0}
    stored = save_as_fp8(save_tiny(source := tmp_path / "source", "glm_moe_dsa", **sizes), (8, 128))
    checkpoint = open_model(source, "8bit")
    model = load_model(checkpoint, Role.TRAINED, GPU)
    attention, o_proj = model.layers[0].self_attn, "model.layers.0.self_attn.o_proj.weight"
    codes = attention.o_proj.packed().cpu()[:32, : stored[o_proj].shape[1]]
    assert codes.view(torch.uint8).equal(stored[o_proj].view(torch.uint8))
    assert not model.lm_head.is_quantized

    with torch.no_grad():  # As training would, and far enough that some codes saturate.
        for weight in model.weights():
            if weight.master is not None:
                weight.master.mul_(1.1)
    (out := tmp_path / "out").mkdir()
    export_policy(model, checkpoint, None, ONE_RANK, out)
    saved, skipped = load_file(out / "model.safetensors"), "model.layers.0.self_attn.kv_b_proj"
    assert stored.keys() - saved.keys() == {f"{skipped}.weight_scale_inv"}
    assert all(tensor.equal(stored[key]) for key, tensor in saved.items() if key.endswith("_scale_inv"))
    grown = (1.1 * stored[o_proj].float()).clamp(-448, 448)
    assert saved[o_proj].dtype is FP8 and relative_error(saved[o_proj].float(), grown) < 0.04
    assert saved[o_proj].float().abs().max() == 448
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]
    assert scheme["weight_block_size"] == [8, 128] and {skipped, "lm_head"} <= set(scheme["modules_to_not_convert"])

    request, config = Request(random_tokens(3), 2, seed=0), EngineConfig(device="cuda")
    [output] = run(load_engine(open_model(out, "8bit"), config), [request])
    scored = Actor(model, TrainerConfig(), 1.0).logprobs([Segment.of(request.prompt, output)])
    assert scored.tolist() == list(output.logprobs)


@pytest.mark.slow
def test_a_run_on_an_fp8_checkpoint_is_exact_and_transformers_loads_its_export(tmp_path):
    project = Project(tmp_path, save_word_model(tmp_path / "model", num_hidden_layers=1, **SMALL))
    save_as_fp8(project.model, (8, 128))
    sizes = "steps=1", "batch_size=2", "rollout.max_new_tokens=2", "critic.warmup_steps=0", "engine.process=false"
    [row] = project.train("device=cuda", "precision=8bit", "algorithm.kl_coef=0.1", *sizes)
    assert row["parity/max_abs_diff"] == row["reference/kl"] == 0
    final = open_model(project.out / "final")
    assert ("quantization_config" in final.raw_config) == (gpu.eight_bit_dtype(GPU) is FP8)
    with pytest.MonkeyPatch.context() as patch:  # Without a GPU, transformers turns FP8 into bf16.
        patch.setattr(torch.cuda, "is_available", lambda: False)
        theirs = reference(final.folder, torch.bfloat16).state_dict()
    assert all(theirs[name].bfloat16().equal(final.tensors[name].bfloat16()) for name in final.tensors)
