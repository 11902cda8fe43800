"""The language-model head. Training takes it a chunk of rows at a time, and so never holds a long sequence's logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import pad

from temper.kernels.backend import on
from temper.kernels.entropy import entropy_grads
from temper.kernels.layers import record
from temper.kernels.weights import Matrix, PackedForm
from temper.token_sets import TopPSet, bitmap

TopPSets = Sequence[TopPSet | None]
LogitLoss = Callable[[slice, Tensor], tuple[Tensor, Tensor]]
"""Takes some rows' logits, and returns each row's loss and its gradient. That may omit the last logits."""


def logits(x: Tensor, head: Matrix, first: int | None = None) -> Tensor:
    """bf16 [rows, width] -> fp32 [rows, vocab], or only the `first` ids', with no gradient."""
    return _logits(x, head.packed(), first or head.shape[0], head.soft_cap)


def _logits(x: Tensor, packed: Tensor, count: int, cap: float | None) -> Tensor:
    scores = on(x).linear(x, packed, count, None, None, torch.float32)
    return on(x).logistic(scores, 2 / cap, 2 * cap, -cap, in_place=True) if cap else scores  # cap * tanh(x / cap)


def cap_slopes(logits: Tensor, head: Matrix) -> Tensor | None:
    """The derivative of the head's soft cap where it gave `logits`, in bf16. None if it has no cap."""
    if head.soft_cap is None:
        return None
    return logits.new_ones(()).addcmul(logits, logits, value=-(head.soft_cap**-2)).bfloat16()


def token_logprobs(
    x: Tensor, head: Matrix, tokens: Tensor, temperature: float, top_p_sets: TopPSets
) -> tuple[Tensor, Tensor]:
    """Returns each row's log-prob of its token within its top-p set, and its entropy over all tokens.

    Both have a gradient, but the entropies' is computed only if the loss uses them.
    """
    logprobs, entropies = record(_TokenLogprobs, x, head.master, head, tokens, temperature, top_p_sets)
    return logprobs, entropies


def log_softmax(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    return on(logits).log_softmax(logits, temperatures, tokens)


def head_loss(x: Tensor, head: Matrix, loss: LogitLoss) -> Tensor:
    """Returns a loss for each row, from all of its logits. The backward pass calls `loss` again."""
    losses: Tensor = record(_HeadLoss, x, head.master, head, loss)
    return losses


def restrict(scores: Tensor, top_p_sets: TopPSets) -> bool:
    """Masks the logits outside each row's top-p set, as the sampler did. Returns whether there was any set."""
    return _mask(scores, _bitmaps(scores, top_p_sets))


def _bitmaps(scores: Tensor, top_p_sets: TopPSets) -> Tensor | None:
    """The rows' sets as bits, on the scores' device. The host does not wait for the copy."""
    if not any(top_p_sets):
        return None
    vocab, size = scores.shape[1], -(-scores.shape[1] // 8)
    bitmaps = torch.empty(len(scores) * size, dtype=torch.uint8, pin_memory=scores.is_cuda)
    memory, whole = bitmaps.numpy().data, b"\xff" * size
    for start, kept in zip(range(0, len(memory), size), top_p_sets, strict=True):
        memory[start : start + size] = whole if kept is None else bitmap(kept, vocab)
    return bitmaps.to(scores.device, non_blocking=True)


def _mask(scores: Tensor, bitmaps: Tensor | None) -> bool:
    if bitmaps is None:
        return False
    if scores.is_cuda:
        bits = 2 ** torch.arange(7, -1, -1, device=scores.device)
        is_cut = (bitmaps[:, None] & bits.byte()) == 0
    else:
        is_cut = torch.from_numpy(np.unpackbits(~bitmaps.numpy()).view(np.bool_))
    scores.masked_fill_(is_cut.view(len(scores), -1)[:, : scores.shape[1]], -torch.inf)
    return True


def row_chunks(x: Tensor) -> list[slice]:
    size = on(x).HEAD_ROWS
    return [slice(start, start + size) for start in range(0, len(x), size)]


def _logits_by_chunk(x: Tensor, head: Matrix, kept: list[Tensor] | None = None) -> Iterator[tuple[slice, Tensor]]:
    """It takes the first chunks out of `kept`, and computes the others."""
    packed = None
    for rows in row_chunks(x):
        if kept:
            yield rows, kept.pop(0)
        else:
            packed = head.packed() if packed is None else packed
            yield rows, _logits(x[rows], packed, head.shape[0], head.soft_cap)


def _rows_to_keep(x: Tensor, head: Matrix, top_p_sets: TopPSets) -> int:
    """A soft cap's slopes need the logits as they were before `restrict`."""
    is_spoilt = head.soft_cap is not None and any(top_p_sets)
    return on(x).KEPT_LOGIT_BYTES // (4 * head.shape[0]) if x.requires_grad and not is_spoilt else 0


def _backward(ctx: Any, x: Tensor, dlogits: Callable[[slice, Tensor], Tensor]) -> tuple[Tensor, Tensor | None]:
    """The gradients for `x` and for the head. `dlogits` maps a chunk's logits to their gradient."""
    head, ops, dx = ctx.head, on(x), torch.empty_like(x)
    transposed = head.packed(PackedForm(transposed=True))
    dhead, accumulate, for_autograd = head.gradient() if ctx.needs_input_grad[1] else (None, False, None)
    if dhead is not None and not (accumulate or len(x)):
        dhead.zero_()
    for rows, scores in _logits_by_chunk(x, head, ctx.kept):
        slopes = cap_slopes(scores, head)
        dscores = dlogits(rows, scores)  # This may overwrite the scores.
        dscores = dscores if slopes is None else dscores.mul_(slopes)
        dx[rows] = ops.input_grad(dscores, transposed, head.shape[1])
        if dhead is not None:
            ops.weight_grad(dscores, x[rows], dhead, accumulate=accumulate or rows.start > 0)
    return dx, for_autograd


class _TokenLogprobs(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        head: Matrix,
        tokens: Tensor,
        temperature: float,
        top_p_sets: TopPSets,
    ) -> tuple[Tensor, Tensor]:
        temperatures = torch.full((len(x),), temperature, dtype=torch.float32, device=x.device)
        logprobs, entropies = torch.empty_like(temperatures), torch.empty_like(temperatures)
        normalizers = temperatures.new_empty(len(x), 2)
        ctx.kept, ctx.bitmaps, room = [], {}, _rows_to_keep(x, head, top_p_sets)
        for rows, scores in _logits_by_chunk(x, head):
            if rows.start + len(scores) <= room:
                ctx.kept.append(scores)
            inputs = scores, temperatures[rows], tokens[rows]
            logprobs[rows] = on(scores).log_softmax(*inputs, entropies[rows], normalizers[rows])
            ctx.bitmaps[rows.start] = _bitmaps(scores, top_p_sets[rows])  # So that the host unpacks them only once.
            if _mask(scores, ctx.bitmaps[rows.start]):
                logprobs[rows] = on(scores).log_softmax(*inputs, None, normalizers[rows])
        ctx.head, ctx.top_p_sets, ctx.temperature = head, top_p_sets, temperature or 1
        ctx.save_for_backward(x, tokens, temperatures, normalizers)
        ctx.set_materialize_grads(False)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, dlogprobs: Tensor | None, dentropies: Tensor | None) -> tuple[Tensor | None, ...]:
        x, tokens, temperatures, normalizers = ctx.saved_tensors
        dy = torch.zeros_like(temperatures) if dlogprobs is None else dlogprobs
        if dentropies is not None and any(ctx.top_p_sets):
            ctx.kept = None  # They were restricted, and the entropy is over all tokens.
        masked_rows = sum(map(len, ctx.kept or ()))

        def dlogits(rows: slice, scores: Tensor) -> Tensor:
            grads = None if dentropies is None else entropy_grads(dentropies[rows], scores, ctx.temperature)
            if rows.start >= masked_rows:
                _mask(scores, ctx.bitmaps[rows.start])
            if grads is None:
                inputs = scores, temperatures[rows], tokens[rows], normalizers[rows]
                return on(dy).log_softmax_backward(dy[rows].contiguous(), *inputs)
            # The sum is in fp32, since a small bonus would vanish if it were added to the kernel's bf16 result.
            scale = dy[rows, None] / ctx.temperature
            grads.addcmul_(scores.div_(ctx.temperature).softmax(1), scale, value=-1)
            return grads.scatter_add_(1, tokens[rows, None].long(), scale).bfloat16()

        return *_backward(ctx, x, dlogits), None, None, None, None


class _HeadLoss(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, head: Matrix, loss: LogitLoss) -> Tensor:
        ctx.head, ctx.loss, ctx.kept = head, loss, None
        ctx.save_for_backward(x)
        losses = x.new_empty(len(x), dtype=torch.float32)
        for rows, scores in _logits_by_chunk(x, head):
            losses[rows] = loss(rows, scores)[0]
        return losses

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        def dlogits(rows: slice, scores: Tensor) -> Tensor:
            grads = ctx.loss(rows, scores)[1].mul_(dy[rows, None]).bfloat16()
            return pad(grads, (0, scores.shape[1] - grads.shape[1]))

        return *_backward(ctx, ctx.saved_tensors[0], dlogits), None, None
