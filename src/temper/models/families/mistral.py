"""Mistral, where its config turns the sliding window off."""

from typing import Any

from temper.models.family import Family, Raw


class Mistral(Family):
    def defaults(self) -> dict[str, Any]:
        return {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def parts(self, config: Raw) -> dict[str, Any]:
        return super().parts(config) | {"qkv_bias": False, "output_bias": False}


FAMILY = Mistral()
