"""Each shipped recipe for GPUs fits its hardware, by the `temper plan` command in its own comment."""

import json
import re
import shlex
from importlib.resources import files

import pytest
from typer.testing import CliRunner

from benchmarks.gpu import SHAPES
from temper.cli.main import app
from tests.models.test_sparse_families import GLM_5_2

SMALL = SHAPES["Qwen3-1.7B"]
MEDIUM = SMALL | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
ON_24_GB = "--memory-gb 24 lora.rank=16 algorithm.lr=2e-5 trainer.micro_batch_tokens=2048"


@pytest.mark.parametrize(
    ("name", "config", "more"),
    [
        ("qwen3-gsm8k", SMALL, ""),
        ("qwen3-gsm8k", SMALL, ON_24_GB),
        ("one-node", MEDIUM, ""),
        ("glm-5.2-cluster", GLM_5_2, ""),
    ],
)
def test_it_fits(tmp_path, monkeypatch, name, config, more):
    text = (files("temper") / f"recipes/{name}.toml").read_text()
    assert "NOT YET RUN" in text and more.removeprefix("--memory-gb 24") in text
    monkeypatch.chdir(tmp_path)
    (tmp_path / f"{name}.toml").write_text(text)
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = re.search(r"^#   temper (plan .*)", text, re.MULTILINE)[1]
    done = CliRunner().invoke(
        app, [*shlex.split(f"{command} {more}"), f"model={tmp_path}", "--json"], catch_exceptions=False
    )
    best = json.loads(done.stdout)["best"]
    for memory in (best["trainer_memory"], best["engine_memory"]):
        assert 0 < sum(memory["parts"].values()) <= memory["available"], memory
