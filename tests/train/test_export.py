"""Two gloo ranks write the model together, and one process writes it from their checkpoint. The files are equal."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from temper.episode import Episode
from temper.files import checksums, files_in
from temper.recipe.schema import Recipe
from temper.run.build.trainers import open_trainer
from tests.models.families import glm5_next, gpt_oss
from tests.support.models import add_parts, random_tokens, reference, save_divisible, save_tiny, text_segment
from tests.support.ranks import export_in_small_files, train_on_ranks

SFT, DIVIDED = {"name": "sft", "lr": 1e-2}, {"expert": 2, "tensor": 2}
LORA = {"rank": 3, "alpha": 7}
CASES = {
    "tied head and attachments": ("attached", {}),
    "copies in an MTP layer": ("glm4_moe", {"algorithm": SFT | {"router_bias_rate": 0.01}}),
    "fused experts": ("fused", {"parallel": DIVIDED}),
    "fp8": ("fp8", {"parallel": DIVIDED}),
    "8 bits": ("fp8", {"precision": "8bit", "parallel": DIVIDED}),
    "lora on fp8 experts": ("fp8", {"lora": LORA | {"targets": ["all-linear", "experts"]}, "parallel": DIVIDED}),
    "lora in 8 bits": ("attached", {"lora": LORA, "precision": "8bit"}),
    "towers and fp32 vectors": ("glm5_next", {"parallel": DIVIDED}),
    "lora on interleaved experts": ("gpt_oss", {"lora": LORA | {"targets": ["experts"]}, "parallel": DIVIDED}),
    "lora merged in fp32": ("fused", {"lora": LORA, "parallel": DIVIDED}),
}


def as_fp8(folder):
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if "_proj" in name and "weights_proj" not in name]:
        rows, columns = tensors[name].shape
        tensors[name] = (500 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.rand(-(-rows // 16), -(-columns // 8)) / 100
    save_file(tensors, folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 8]}
    (folder / "config.json").write_text(json.dumps(config))


def save_models(folder):
    add_parts(save_tiny(folder / "llama", tie_word_embeddings=True), folder / "attached", "FS", mtp=True)
    file = add_parts(save_tiny(folder / "plain", "glm4_moe"), folder / "glm4_moe", mtp=True) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"model.layers.2.shared_head.head.weight": tensors["lm_head.weight"].clone()}, file)
    reference(save_divisible(folder / "moe", "qwen3_moe")).save_pretrained(folder / "fused", save_original_format=False)
    save_divisible(folder / "fp8", "glm_moe_dsa")
    as_fp8(folder / "fp8")
    save_divisible(folder / "glm5_next", "glm5_next", **glm5_next.DIVISIBLE)
    save_divisible(folder / "gpt_oss", "gpt_oss", **gpt_oss.DIVISIBLE)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    new, jobs = tmp_path_factory.mktemp, {}
    save_models(models := new("models"))
    episodes = [Episode("e", n, [text_segment(random_tokens(30, n))], "finished", 1.0) for n in range(2)]
    for name, (model, tables) in CASES.items():
        shared = {"model": str(models / model), "env": {"data": __file__}, "algorithm": SFT, "cluster": {"trainers": 2}}
        recipe = Recipe.model_validate(shared | tables)
        jobs[name] = {"recipe": recipe, "episodes": episodes, "save": new("state"), "export": new("together")}
    results = train_on_ranks(jobs, 2, new("ranks"))
    return {name: (job, [rank["exported"] for rank in results[name]]) for name, job in jobs.items()}


@pytest.mark.parametrize("case", CASES)
def test_ranks_write_the_files_of_one_process_byte_for_byte(exported, tmp_path, case):
    job, reported = exported[case]
    (before := tmp_path / "before").mkdir()
    (alone := tmp_path / "alone").mkdir()
    with open_trainer(job["recipe"], None) as trainer:
        export_in_small_files(trainer, before)
        trainer.restore(job["save"])
        export_in_small_files(trainer, alone)
    names, together = files_in(alone), job["export"]
    assert files_in(together) == names
    assert all((together / name).read_bytes() == (alone / name).read_bytes() for name in names)
    assert checksums(before, names) != checksums(alone, names)
    weights = [name for name in names if name.endswith(".safetensors")]
    assert reported[0] | reported[1] == checksums(together, weights)
    assert sum(map(len, reported)) == len(weights) and min(map(len, reported)) >= 2
