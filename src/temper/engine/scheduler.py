"""Decides which tokens each step computes: continuous batching, chunked prefill, prefix reuse and preemption."""

from collections import deque

from temper.engine.cache_manager import CacheManager
from temper.engine.sequence import Sequence


class Scheduler:
    def __init__(self, cache: CacheManager, max_sequences: int, step_tokens: int) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.epoch = 0
        """Rises with each push. Prefix keys begin with it, so new episodes never find pages from older weights."""
        self.preemptions = 0
        self._max_sequences, self._step_tokens = max_sequences, step_tokens

    def add(self, sequence: Sequence) -> None:
        (self.waiting.appendleft if sequence.request.urgent else self.waiting.append)(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It may have been removed already."""
        for queue in (self.running, self.waiting):
            if sequence in queue:  # A deque's ValueError would take the time to spell out all its tokens.
                queue.remove(sequence)
                break
        self.cache.release(sequence)

    def plan(self) -> list[tuple[Sequence, int]]:
        """The sequences of the next step, oldest first, each with how many new tokens it computes."""
        self.cache.begin_step()
        plan: list[tuple[Sequence, int]] = []
        deferred: list[Sequence] = []
        budget = self._step_tokens
        while budget and (len(plan) < len(self.running) or self._admit(deferred)):
            sequence = self.running[len(plan)]
            left = len(sequence.tokens) + sequence.pending - sequence.computed
            if count := self.cache.advance(sequence, left if left < budget else budget):
                plan.append((sequence, count))
                budget -= count
            elif self._preempt_newest() is sequence:
                break
        self.waiting.extendleft(reversed(deferred))
        return plan

    def epoch_for(self, wanted: int | None) -> int:
        """Another engine may be a push ahead, and pages from our older weights must not get its epoch."""
        return self.epoch if wanted is None else min(wanted, self.epoch)

    def begin_epoch(self, version: int, *, recompute: bool) -> None:
        self.epoch = max(self.epoch, version) + 1  # The same on all engines, however many pushes each has seen.
        if recompute:
            while self.running:
                self._preempt_newest()
            for sequence in self.waiting:
                sequence.output.cache_epoch = None

    def reset(self, cache: CacheManager) -> None:
        """Starts on an empty cache. Running sequences wait again, in their order."""
        while self.running:
            self.cache.release(sequence := self.running.pop())
            self.waiting.appendleft(sequence)
        self.cache = cache

    def _admit(self, deferred: list[Sequence]) -> bool:
        """Starts a waiting sequence. One that can reuse more after this step is `deferred`, and keeps its seat."""
        while self.waiting:
            sequence = self.waiting[0]
            if len(self.running) + len(deferred) >= self._max_sequences and not sequence.request.urgent:
                break
            epoch = sequence.output.cache_epoch
            sequence.output.cache_epoch = self.epoch_for(epoch)
            self.cache.reuse_prefix(sequence)
            should_wait = self.cache.should_wait(sequence)
            if not should_wait and self.cache.admit(sequence):
                if not sequence.output.tokens and not sequence.pending:
                    sequence.output.cached_tokens = sequence.computed
                self.running.append(self.waiting.popleft())
                return True
            self.cache.release(sequence)
            sequence.output.cache_epoch = epoch
            if not should_wait:
                break
            deferred.append(self.waiting.popleft())
        return False

    def _preempt_newest(self) -> Sequence:
        sequence = self.running.pop()
        self.cache.release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence
