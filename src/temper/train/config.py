"""The settings of the trainer's forward and backward passes."""

from typing import Literal, Self

from pydantic import Field

from temper.settings import Settings
from temper.train.packing import MicroBatch


class TrainerConfig(Settings):
    """How the trainer spends memory. These keys change the gradient only by rounding."""

    micro_batch_tokens: int | None = Field(None, ge=1, le=1 << 24)
    """The most tokens that a rank has in one forward and backward pass. A longer sequence gets a pass to itself. By
    default 2,048, and on a GPU up to 16,384, as far as a third of its spare memory allows."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Whether activations are recomputed in the backward pass. `auto` does so above `micro_batch_tokens`, and in every
    pass if the run would otherwise not fit in memory."""

    @property
    def token_budget(self) -> int:
        """`micro_batch_tokens`, or its least default if neither the recipe nor the planner has set it."""
        return self.micro_batch_tokens or 2048

    def saving_memory(self) -> Self:
        """The same, with "auto" turned on for every pass."""
        return self.model_copy(update={"activation_checkpointing": self.activation_checkpointing is not False})

    def recomputes(self, micro: MicroBatch) -> bool:
        if self.activation_checkpointing == "auto":
            return micro.peak_tokens > self.token_budget  # Ranks that exchange tokens must decide alike.
        return self.activation_checkpointing
