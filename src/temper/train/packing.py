"""Segments packed end to end into micro-batches, with no padding and each shared prefix computed once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from temper.episode import Segment
from temper.generation import ROUTE_TYPE
from temper.kernels import Span, pages_for
from temper.kernels.metadata import int32_tensor
from temper.models.interfaces import TokenBatch
from temper.parallel.mesh import ONE_DEVICE, Mesh
from temper.parallel.ranks import Ranks
from temper.token_sets import TopPSet
from temper.train.context import divide_context

# Shared prefixes cost no rows, but attention still lays them out once for each sequence.
_KEYS_PER_TOKEN = 4

PrefixKeys = Callable[[Segment], Sequence[Any]]
"""Gives a key for each position of a segment. Two segments share the prefix in which their keys are equal."""


class ForeignSegment(Segment):
    """A segment that other ranks pack. This rank only numbers its action tokens."""


@dataclass(frozen=True)
class MicroBatch:
    """The model's outputs for `inputs` predict `targets`. `actions` gives their indices in the whole batch."""

    inputs: TokenBatch
    actions: Tensor
    targets: Tensor
    top_p_sets: list[TopPSet | None]
    routes: Tensor | None
    """The experts that each token went to in the rollout, for routing replay."""
    prefix_keys: list[Any]
    """The prefix key of each token."""
    partition: str
    peak_tokens: int = 0
    """The most tokens that any rank has in this pass."""


@dataclass(frozen=True)
class PackedBatch:
    """Action tokens are numbered segment by segment, in the order given, however the micro-batches fall."""

    micro_batches: list[MicroBatch]
    """This rank's passes. All ranks have equally many for each partition, so some may have no tokens."""
    actions: int
    covered: Tensor
    """The indices of the action tokens that are in some micro-batch of some rank."""
    computed_tokens: int

    def reversed(self) -> "PackedBatch":
        return replace(self, micro_batches=self.micro_batches[::-1])


class _Item(NamedTuple):
    context: Sequence[Any]
    """The prefix keys up to the last action token. What follows that token predicts nothing."""
    first_action: int
    positions: list[int]
    segment: Segment


def pack(
    segments: Sequence[Segment],
    token_budget: int,
    device: torch.device,
    prefix_keys: PrefixKeys | None = None,
    partitions: Sequence[str | None] | None = None,
    mesh: Mesh = ONE_DEVICE,
) -> PackedBatch:
    """Packs segments into micro-batches of `token_budget` tokens a rank. A longer segment gets one to itself.

    Segments of different `partitions` never share a micro-batch. Those of the partition None are left out, though their
    action tokens are still numbered. All ranks of the mesh must call this together.
    """
    route = next((segment.routes[0] for segment in segments if segment.routes), None) if prefix_keys is None else None
    prefix_keys = prefix_keys or (_tokens if route is None else _with_routes(b"\xff" * len(route)))
    partitions = partitions or [""] * len(segments)
    items: dict[str, list[_Item]] = {name: [] for name in sorted({name for name in partitions if name is not None})}
    actions, covered = 0, []
    for segment, partition in zip(segments, partitions, strict=True):
        first_action, actions = actions, actions + segment.actions
        covered.append(torch.arange(first_action, first_action if partition is None else actions))
        if first_action < actions and partition is not None and not isinstance(segment, ForeignSegment):
            positions = [at for at, is_action in enumerate(segment.action_mask) if is_action]
            if positions[0] == 0:
                raise ValueError("a segment's first token has no context, so it cannot be an action")
            items[partition].append(_Item(prefix_keys(segment)[: positions[-1]], first_action, positions, segment))
    groups = [_groups(of_partition, token_budget * mesh.sequence.size) for of_partition in items.values()]
    passes = map(max, zip(*mesh.world.all_gather_ints(list(map(len, groups))), strict=True))
    micro_batches = [
        _micro_batch(group, partition, route, device, mesh.sequence)
        for partition, own, count in zip(items, groups, passes, strict=True)
        for group in own + [[]] * (count - len(own))
    ]
    tokens = mesh.world.all_gather_ints([len(micro.inputs.tokens) for micro in micro_batches])
    return PackedBatch(
        [replace(micro, peak_tokens=max(counts)) for micro, *counts in zip(micro_batches, *tokens, strict=True)],
        actions,
        torch.cat([torch.arange(0), *covered]).to(device),
        sum(map(sum, tokens)),
    )


def new_tokens(contexts: Sequence[Sequence[Any]]) -> list[int]:
    """Returns the number of tokens in each context that it does not share with the context before it."""
    return [len(context) - _common_prefix(previous, context) for previous, context in pairwise([[], *contexts])]


def _tokens(segment: Segment) -> list[int]:
    return segment.tokens


def _with_routes(unknown: bytes) -> PrefixKeys:
    def prefix_keys(segment: Segment) -> list[tuple[int, bytes]]:
        return list(zip(segment.tokens, [*(segment.routes or ()), *[unknown] * len(segment.tokens)], strict=False))

    return prefix_keys


def _common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _groups(items: list[_Item], budget: int) -> list[list[_Item]]:
    items = sorted(items, key=lambda item: list(item.context))  # Neighbours share their longest prefixes.
    costs = new_tokens([item.context for item in items])
    even_share = sum(costs) / max(1, math.ceil(sum(costs) / budget))
    groups: list[list[_Item]] = []
    rows = keys = 0
    for item, cost in zip(items, costs, strict=True):
        length = len(item.context)
        if not groups or rows >= even_share or rows + cost > budget or keys + length > _KEYS_PER_TOKEN * budget:
            groups.append([])
            rows, keys, cost = 0, 0, length
        groups[-1].append(item)
        rows, keys = rows + cost, keys + length
    return groups


def _micro_batch(
    items: list[_Item], partition: str, route: bytes | None, device: torch.device, ranks: Ranks
) -> MicroBatch:
    """`route` is any token's routes, if they are replayed. `ranks` divide the micro-batch's tokens."""
    tokens: list[int] = []
    prefix_keys: list[Any] = []
    # For each action token: its index in the whole batch, the row that predicts it, itself and its top-p set.
    numbers, outputs, targets, top_p_sets = list[int](), list[int](), list[int](), list[TopPSet | None]()
    spans: list[Span] = []
    previous: Sequence[Any] = []
    rows: list[int] = []
    pages = 0
    for item in items:
        shared, length = _common_prefix(previous, item.context), len(item.context)
        rows = [*rows[:shared], *range(len(tokens), len(tokens) + length - shared)]
        if shared < length:
            spans.append(Span(length - shared, length, range(pages, pages := pages + pages_for(length)), rows))
        tokens += item.segment.tokens[shared:length]
        prefix_keys += item.context[shared:]
        numbers += range(item.first_action, item.first_action + len(item.positions))
        outputs += [rows[at - 1] for at in item.positions]
        targets += [item.segment.tokens[at] for at in item.positions]
        top_p_sets += item.segment.top_p_sets or [None] * len(item.positions)
        if len(top_p_sets) != len(targets):
            raise ValueError("a segment must have one top-p set for each action token")
        previous = item.context
    key_gather = None
    if ranks.size > 1:
        own_rows, spans, key_gather = divide_context(spans, ranks)
        tokens, prefix_keys = [tokens[row] for row in own_rows], [prefix_keys[row] for row in own_rows]
        moved = {row: at for at, row in enumerate(own_rows)}
        own = [at for at, row in enumerate(outputs) if row in moved]
        numbers, outputs = [numbers[at] for at in own], [moved[outputs[at]] for at in own]
        targets, top_p_sets = [targets[at] for at in own], [top_p_sets[at] for at in own]
    routes = None
    if route is not None:
        ids = np.frombuffer(b"".join(ids for _, ids in prefix_keys), ROUTE_TYPE)
        width = len(route) // ids.itemsize
        routes = torch.tensor(ids, dtype=torch.int32, device=device).view(len(tokens), width)
    return MicroBatch(
        TokenBatch.of(tokens, spans, outputs, device, key_gather),
        torch.tensor(np.array(numbers, np.int64), device=device),
        int32_tensor(targets, device),
        top_p_sets,
        routes,
        prefix_keys,
        partition,
    )
