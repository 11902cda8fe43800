"""The shapes that the kernels take, and where a flat batch's tokens belong: in which sequence, and on which page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from temper.parallel.ranks import Ranks

PAGE_TOKENS = 16
SCALE_BLOCK = 128
"""In an 8-bit matmul, so many values of a row share one scale."""
FP8 = torch.float8_e4m3fn
LARGEST_CODE = {torch.int8: 127, FP8: 448}


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def int32_tensor(numbers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """NumPy reads a list several times as fast as torch does."""
    return torch.tensor(np.array(numbers, np.int32), device=device)


class Heads(NamedTuple):
    """The shape of a row of qkv, which is [queries | keys | values]."""

    queries: int
    kv: int
    dim: int

    @property
    def page_size(self) -> int:
        """Elements in one layer's page. Values are padded to whole strips of 16 columns."""
        return self.kv * PAGE_TOKENS * (self.dim + -(-self.dim // 16) * 16)

    @property
    def shape(self) -> "AttentionShape":
        return AttentionShape(*self, self.dim, False, float(1 / np.sqrt(np.float32(self.dim))))


class QkvLayout(NamedTuple):
    """The heads that a layer projects, and how `prepare_heads` makes [queries | keys | values] of them."""

    queries: int
    kv: int
    dim: int
    gated: bool = False
    """Whether each query head is followed by its gate."""
    k_eq_v: bool = False
    """Whether no values are projected, and the keys before their norm serve for them."""
    value_norm: bool = False
    """Whether values are normed too, with no gain."""

    @property
    def width(self) -> int:
        return (self.queries + 2 * self.kv) * self.dim


class HeadNorms(NamedTuple):
    """The RMSNorms of each head of the queries and of the keys."""

    query_gain: Tensor
    key_gain: Tensor
    eps: float


class AttentionShape(NamedTuple):
    """The shape of attention. What its KV cache holds of a token is called an entry."""

    queries: int
    kv: int
    dim: int
    value_dim: int
    values_in_keys: bool
    """Whether an entry is keys alone, whose first columns serve as values. Otherwise it is [keys | values]."""
    scale: float
    window: int = 0
    """If this is not 0, a query sees only that many positions, counting its own. Sparse attention has no window."""

    @property
    def entry_size(self) -> int:
        return self.kv * (self.dim if self.values_in_keys else self.dim + self.value_dim)


class Rotation(NamedTuple):
    """Where RoPE applies in a row: from `offset` in each of its first `heads` heads."""

    heads: int
    dim: int
    offset: int = 0
    interleaved: bool = False


class Routing(NamedTuple):
    active: int
    groups: int
    active_groups: int
    normalize: bool
    scale: float
    """Multiplies the chosen experts' weights."""
    logit_scale: float = 1.0


class Grouping(NamedTuple):
    """Which matrix of a stack each output row takes. It is made once for all of a layer's matmuls, in both passes."""

    ids: Tensor | None
    """int32. Without them, the rows take the matrices in turn."""
    order: Tensor | None = None
    """On a GPU, int32 [rows]: the rows of the first matrix in ascending order, then those of the next, and so on."""
    firsts: Tensor | None = None
    """On a GPU, int32 [matrices + 1]: where each matrix's rows begin in `order`."""


class Activation(NamedTuple):
    """g * sigmoid(g * (alpha + cubic * g^2)) * (up + up_bias), with the gate g at most `limit`, and |up| too."""

    alpha: float = 1.0
    cubic: float = 0.0
    limit: float = float("inf")
    up_bias: float = 0.0


SWIGLU = Activation()


class CacheGroup(NamedTuple):
    """How far back a layer reads its cache. Layers that read equally far share a pool of pages and a page table."""

    window: int | None = None
    """How many positions a token reads, its own included. None is all of them."""
    chunk: int | None = None
    """A recurrent layer runs from the state at its open chunk's start, with the window of that chunk's first token."""

    def first_page(self, position: int) -> int:
        """The first of a sequence's pages that the token at `position`, or any later one, reads."""
        if self.window is None:
            return 0
        return max(0, position - position % (self.chunk or 1) + 1 - self.window) // PAGE_TOKENS


FULL_ATTENTION = CacheGroup()


class Sinkhorn(NamedTuple):
    """How a hyper-connection balances its matrix: the steps normalise its columns and its rows in turn."""

    streams: int
    steps: int
    eps: float


class KeyPooling(NamedTuple):
    """Gives an indexer one key for each pool of tokens: in each channel, their mean under softmax(gates + bias)."""

    gates: Tensor
    """bf16 [rows, dim]"""
    bias: Tensor
    """fp32 [tokens in a pool, dim]. A page holds whole pools."""


def index_page_size(dim: int, pool: int) -> int:
    """Elements in a page of an indexer's cache. With pools, it has each token's [key | gate], then each pool's key."""
    return PAGE_TOKENS * dim if pool == 1 else (2 * PAGE_TOKENS + PAGE_TOKENS // pool) * dim


class Span(NamedTuple):
    """One sequence's part in a batch."""

    queries: int
    """How many of its last positions are rows of the batch. Spans take their rows in order."""
    length: int
    pages: Sequence[int]
    key_rows: Sequence[int] = ()
    """In training, the row that holds each position. In the engine, all but the queries' own keys are cached."""
    first_page: int = 0
    """How many of the sequence's pages come before `pages`. They lie behind a window, and have been released."""
    states: Mapping[int, int] | None = None
    """Slots of recurrent states, by the number of tokens that each sums up. Those past the span's start are written."""


class KeyGather(NamedTuple):
    """Under context parallelism, a batch's keys are the rows of these ranks, one rank after another."""

    ranks: Ranks
    row_counts: list[int]
    spans: Sequence[Span] = ()
    """The spans of the undivided batch."""
    order: Sequence[int] = ()
    """Where each of the undivided batch's rows lies among the gathered ones."""


@dataclass(frozen=True)
class AttentionMetadata:
    """Tells attention which sequence and cache slot each token of a packed batch belongs to. The tensors are int32."""

    positions: Tensor
    spans: Tensor
    """[sequences, 4]: first row, queries, length, and an offset, which may be negative.

    Position p is on page `pages[offset + p // PAGE_TOKENS]`. Pages before `CacheGroup.first_page` have no entry.
    """
    pages: Tensor
    key_rows: Tensor
    """The rows whose keys and values are written to the cache, and `slot_mapping`, where each goes."""
    slot_mapping: Tensor
    max_seq_len: int
    """No sequence in the batch is longer than this."""
    is_whole: bool
    """Whether every key is a row of the batch."""
    key_gather: KeyGather | None = None
    state_reads: Tensor | None = None
    """[sequences]: the slot of the state at the start of the first query's chunk, or -1 in a sequence's first chunk.

    It is None in training, where each sequence runs from its first position and no state is kept.
    """
    state_writes: Tensor | None = None
    """[rows]: the slot that takes the state after this row, which then ends a chunk, or else -1."""
    groups: Mapping[CacheGroup, "AttentionMetadata"] = field(default_factory=dict)
    """The metadata of the layers that have another page table than this one."""
    source: Sequence[Span] = ()
    """The spans that it was made of, for tables that only some layers need."""

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device, key_gather: KeyGather | None = None) -> Self:
        positions: list[int] = []
        table: list[tuple[int, int, int, int]] = []
        pages: list[int] = []
        key_rows: list[int] = []
        slot_mapping: list[int] = []
        for span in spans:
            first_row, start = len(positions), span.length - span.queries
            offset = len(pages) - span.first_page
            table.append((first_row, span.queries, span.length, offset))
            pages += span.pages
            positions += range(start, span.length)
            key_rows += span.key_rows or range(first_row, first_row + span.queries)
            written = range(0 if span.key_rows else start, span.length)
            slot_mapping += [pages[offset + at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in written]
        as_tensor, lengths = partial(int32_tensor, device=device), [span.length for span in spans]
        layout = as_tensor(positions), as_tensor(table).view(-1, 4), as_tensor(pages)
        writes = as_tensor(key_rows), as_tensor(slot_mapping)
        reads, stores = map(as_tensor, _state_slots(spans)) if spans and spans[0].states is not None else (None, None)
        sizes = max(lengths, default=1), len(key_rows) == sum(lengths)
        return cls(*layout, *writes, *sizes, key_gather, reads, stores, source=spans)

    def of_group(self, group: CacheGroup) -> "AttentionMetadata":
        """The metadata for a layer of this group. In training, one page table serves all groups."""
        return self.groups.get(group, self)

    def all_keys(self, own: Tensor) -> Tensor:
        """Takes a row for each of this rank's tokens, and returns the rows that `key_rows` counts."""
        return own if self.key_gather is None else self.key_gather.ranks.all_gather(own, self.key_gather.row_counts)

    def check_whole(self) -> None:
        if not self.is_whole:
            raise ValueError("attention has no gradient through keys that an earlier batch cached")

    def read_only(self) -> Self:
        """Returns metadata for the same queries that writes nothing to the cache."""
        return replace(self, key_rows=self.key_rows[:0], slot_mapping=self.slot_mapping[:0], is_whole=False)


class CacheWrite(NamedTuple):
    """Where the keys and values of a batch go."""

    metadata: AttentionMetadata
    cache: Tensor


def _state_slots(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    reads: list[int] = []
    writes: list[int] = []
    for span in spans:
        start, states = span.length - span.queries, span.states or {}
        reads.append(states.get(max((at for at in states if at <= start), default=0), -1))
        writes += [states.get(at + 1, -1) for at in range(start, span.length)]
    return reads, writes
