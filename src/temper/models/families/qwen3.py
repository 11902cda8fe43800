"""Qwen3, which norms each head of its queries and keys."""

from typing import Any

from temper.models.families.qwen2 import Qwen
from temper.models.family import Raw


class Qwen3(Qwen):
    def defaults(self) -> dict[str, Any]:
        return {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}

    def parts(self, config: Raw) -> dict[str, Any]:
        return super().parts(config) | {"qk_norm": True}


FAMILY = Qwen3()
