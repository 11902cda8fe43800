"""Llama, and the many models in its form, such as SmolLM2."""

from typing import Any

from temper.models.family import Family, Raw


class Llama(Family):
    def defaults(self) -> dict[str, Any]:
        return {"max_position_embeddings": 2048}

    def parts(self, config: Raw) -> dict[str, Any]:
        return super().parts(config) | {"mlp_bias": bool(config.get("mlp_bias"))}


FAMILY = Llama()
