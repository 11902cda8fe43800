"""The model that every run starts from: random weights, then SFT on a careless walker's trips."""

import json
from pathlib import Path

from sao_study import lake
from tokenizers import Tokenizer, models, pre_tokenizers

from temper import api
from temper.files import replacing_file

UNKNOWN, END = "<|unk|>", "<|end|>"
# It adds nothing but the end of a turn, so SFT's messages and RL's plain text are the same tokens.
TEMPLATE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}" + END + "{% endif %}{% endfor %}"
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
BATCH = 32
FIRST_SEED = 2 * 10**9
"""Apart from the seeds of RL's tasks."""


def cold_start(folder: Path, steps: int) -> Path:
    """Does whatever part is not done yet, and returns the model's folder."""
    random, data = folder / "random", folder / "demonstrations.jsonl"
    if not (random / "config.json").exists():
        api.model_init(_write_config(folder / "config"), random)
    if not data.exists():
        with replacing_file(data) as file:
            file.writelines(json.dumps(lake.demonstration(FIRST_SEED + n)) + "\n" for n in range(steps * BATCH))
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


def _write_config(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    words = [UNKNOWN, END, *lake.WORDS]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([UNKNOWN, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    config = {"model_type": "llama", "vocab_size": len(words), "max_position_embeddings": 64, "rope_theta": 100.0}
    config |= {"eos_token_id": words.index(END), "initializer_range": 0.06}
    (folder / "config.json").write_text(json.dumps(config | SHAPE))
    return folder
