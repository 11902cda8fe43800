"""Tiny models of families that only transformers defines."""

import shutil

import torch
import transformers

from tests.support.projects import SPECIAL, WORDS

VOCAB = len(SPECIAL + WORDS)
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "gpt2": {"n_head": 4},
    "gemma2": _ATTENTION | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 0.5},
    "mixtral": _ATTENTION | {"num_local_experts": 3},
    "mamba": {"state_size": 4},
}


def save_other(folder, word_model, family, seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(
        family, **sizes, **FAMILIES[family], bos_token_id=1, eos_token_id=2, initializer_range=0.1
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.repetition_penalty = 2.0
    model.save_pretrained(folder)
    for file in word_model.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder
