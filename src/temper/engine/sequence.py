"""A request inside the engine, and the part of the cache that it holds."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from temper.engine.logits_processor import LogitsProcessor
from temper.engine.pages import page_key
from temper.engine.rejection import Draft
from temper.engine.windows import Window
from temper.generation import Generation, Request
from temper.kernels import PAGE_TOKENS, pages_for
from temper.token_sets import TopPSet


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: list[int]
    """The prompt and the output."""
    output: Generation
    limit: int = 0
    """The length at which it ends, if nothing stops it sooner."""
    reads_logits: bool = False
    """Whether the host masks, penalises or lists its logits. For that it needs every earlier token."""
    pending: int = 0
    """How many tokens have been drawn on the device after `tokens`, and are yet to be read."""
    drawn_row: int = 0
    """The row of the last of them among its step's draws."""
    computed: int = 0
    """How many tokens the cache has taken in, or takes in during the step being planned."""
    pages: list[int] = field(default_factory=list)
    """Its page table for full attention."""
    published: int = 0
    """How many of those pages the prefix cache has been offered."""
    windows: list[Window] = field(default_factory=list)
    """What it holds for each group of sliding or recurrent layers."""
    checkpoints: list[int] = field(default_factory=list)
    """The prefixes, in pages and ascending, at which it has yet to leave its windows in the prefix cache."""
    keys: list[bytes] = field(default_factory=list)
    """The prefix-cache key of each full page in `keys_epoch`, as far as they have been needed."""
    keys_epoch: int | None = None
    drafts: list[Draft] = field(default_factory=list)
    """The next step verifies these. They outlast preemption, so that scheduling cannot change a result."""
    processor: LogitsProcessor | None = None
    """Made at the first sampled token of a request that has penalties."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def pages_needed(self) -> int:
        return pages_for(len(self.tokens) + self.pending + len(self.drafts))

    def hash_pages(self, count: int, lookahead: bool) -> None:
        """Makes sure that `keys` covers the first `count` pages."""
        if self.keys_epoch != self.output.cache_epoch:
            self.keys, self.keys_epoch = [], self.output.cache_epoch
        for start in range(len(self.keys) * PAGE_TOKENS, count * PAGE_TOKENS, PAGE_TOKENS):
            previous = self.keys[-1] if self.keys else repr((self.keys_epoch, self.request.cache_salt)).encode()
            self.keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS + lookahead]))

    def process_logits(self, logits: Tensor, drafts: int) -> None:
        """Apply the request's mask and penalties to `logits` [vocab], which follow the output and so many drafts."""
        request, output = self.request, self.output.tokens
        if request.allowed:
            logits.masked_fill_(~torch.from_numpy(request.allowed(output)).to(logits.device), -torch.inf)
        if request.penalties:
            if self.processor is None:
                self.processor = LogitsProcessor(request, request.penalties, len(logits), logits.device)
            output = self.tokens[len(request.prompt) - request.earlier_output :]
            self.processor(logits, output, [draft.token for draft in self.drafts[:drafts]])

    def append(self, token: int, logprob: float, top_p_set: TopPSet | None, version: int) -> bool:
        """Record a token with its log-prob and the weights' version. Returns whether it ends the sequence."""
        request, output = self.request, self.output
        self.tokens.append(token)
        output.tokens.append(token)
        output.logprobs.append(logprob)
        output.versions.append(version)
        if output.top_p_sets is not None and top_p_set is not None:
            output.top_p_sets.append(top_p_set)
        if token in request.stop_tokens or (request.stop_when and request.stop_when(output.tokens)):
            output.finish_reason = "stop"
            return True
        return len(self.tokens) == self.limit

    def end(self) -> None:
        """A step that was launched before the end was known counts for nothing, like a rejected draft."""
        self.pending, self.computed = 0, min(self.computed, len(self.tokens) - 1)
