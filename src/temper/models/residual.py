"""Residual connections: how a sublayer reads the residual stream, and how its output returns to it."""

from collections.abc import Callable
from typing import NamedTuple, Self

from torch import Tensor, nn

from temper import kernels
from temper.kernels import Vector
from temper.models.config import ModelConfig
from temper.models.norm import RMSNorm

Sublayer = Callable[[Tensor | None], Tensor]
"""Returns its fp32 output, plus the tensor that it is given. Its last matmul does the addition for nothing."""


class Branch(NamedTuple):
    """The residual stream where a sublayer branches off."""

    hidden_states: Tensor
    """The sublayer's normed input."""
    stream: Tensor
    mixing: Tensor | None = None
    """A row for each token, which says how several streams take up the sublayer's output."""

    def take_rows(self, rows: Tensor) -> Self:
        """Keeps some tokens for `Residual.write`, which does not read `hidden_states`."""
        mixing = None if self.mixing is None else kernels.take_rows(self.mixing, rows)
        return self._replace(stream=kernels.take_rows(self.stream, rows), mixing=mixing)


class Residual(nn.Module):
    """The pre-norm connection, x + sublayer(norm(x))."""

    def __init__(self, config: ModelConfig, norm: str) -> None:
        super().__init__()
        self.norm = RMSNorm(config, norm)

    def read(self, x: Tensor) -> Branch:
        return Branch(*kernels.branch_off(x, self.norm.gain, self.norm.eps))

    def write(self, branch: Branch, sublayer: Sublayer) -> Tensor:
        return sublayer(branch.stream)


class SandwichResidual(Residual):
    """Gemma's connection, x + norm(sublayer(norm(x))), and then times `scalar` if there is one."""

    def __init__(self, config: ModelConfig, norm: str, output_norm: str, scalar: Vector | None = None) -> None:
        super().__init__(config, norm)
        self.output_norm, self.scalar = RMSNorm(config, output_norm), scalar

    def write(self, branch: Branch, sublayer: Sublayer) -> Tensor:
        return self.output_norm.added_to(branch.stream, sublayer(None), self.scalar)
