"""The model that every run starts from: random weights, then SFT on a careless walker's trips."""

import json
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

from sao_study.tasks import Task
from tokenizers import Tokenizer, models, pre_tokenizers

from temper import api
from temper.files import replacing_file

UNKNOWN, END = "<|unk|>", "<|end|>"
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
BATCH = 32
FIRST_SEED = 2 * 10**9
"""Apart from the seeds of RL's tasks."""


def cold_start(task: Task, folder: Path) -> Path:
    """Does whatever part is not done yet, and returns the model's folder."""
    random, data, steps = folder / "random", folder / "demonstrations.jsonl", task.sft_steps
    if not (random / "config.json").exists():
        api.model_init(write_config(task, folder / "config"), random)
    if not data.exists():
        rows = (row(task, texts) for seed in count(FIRST_SEED) for texts in task.demonstrations(seed))
        with replacing_file(data) as file:
            file.writelines(json.dumps(one) + "\n" for one in islice(rows, steps * BATCH))
    recipe = {
        "model": str(random),
        "device": "cpu",
        "steps": steps,
        "batch_size": BATCH,
        "checkpoint_every": 200,
        "algorithm": {"name": "sft", "lr": 3e-3},
        "optimizer": {"schedule": "cosine", "warmup_steps": steps // 20},
        "env": [{"name": "demonstrations", "data": str(data)}],
    }
    return api.train(recipe, folder / "sft").final


def row(task: Task, texts: Sequence[str]) -> dict[str, list[int]]:
    """An SFT row with the tokens that an episode would have. `texts` are views and replies in turn."""
    ids, marked = _vocabulary(task), []
    for view, reply in zip(texts[::2], texts[1::2], strict=True):
        marked += [(word, int(task.learns_views and bool(marked))) for word in view.split()]
        marked += [(word, 1) for word in reply.split() + [END] * task.ends_turns]
    return {"input_ids": [ids[word] for word, _ in marked], "loss_mask": [mark for _, mark in marked]}


def _vocabulary(task: Task) -> dict[str, int]:
    return {word: number for number, word in enumerate([UNKNOWN, END, *task.words])}


def write_config(task: Task, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    words = _vocabulary(task)
    tokenizer = Tokenizer(models.WordLevel(words, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([UNKNOWN, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"model_type": "llama", "vocab_size": len(words), "num_hidden_layers": task.layers, **SHAPE}
    config |= {"max_position_embeddings": task.context, "rope_theta": 100.0}
    config |= {"eos_token_id": words[END], "initializer_range": 0.06}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
