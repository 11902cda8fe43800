"""The engine, one step at a time and on one thread."""

import time
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from pydantic import Field
from torch import Tensor

from temper import kernels
from temper.engine.decoding import RecordedDecoder
from temper.engine.drafting import Progress, Speculator
from temper.engine.rejection import verified
from temper.engine.routes import record_routes
from temper.engine.sampler import Draw, draw, likeliest, nucleus_of, uniform
from temper.engine.scheduler import Scheduler, Sequence
from temper.engine.timing import PassSums
from temper.errors import InputError
from temper.generation import Generation, Request, check_tokens
from temper.kernels import PAGE_TOKENS, Span, pages_for
from temper.machine import available_memory
from temper.models.config import ModelConfig
from temper.models.decoder import LanguageModel, TokenBatch
from temper.models.layer import Layer, bytes_per_token, new_caches
from temper.models.mtp import Drafter
from temper.settings import Settings

DRAFT_STEPS = 4


class EngineConfig(Settings):
    max_sequences: int = Field(128, ge=1, le=65_536)
    step_tokens: int = Field(768, ge=1, le=1 << 20)
    """The most tokens in one forward pass, besides drafts. Longer prompts are prefilled in chunks."""
    cache_tokens: int | None = Field(None, ge=2 * PAGE_TOKENS, le=1 << 30)
    """By default, what `max_sequences` full contexts need or a quarter of free memory holds, whichever is less."""
    recompute_on_push: bool = False
    """Whether running episodes compute their KV cache again with new weights."""
    draft_steps: int | None = Field(None, ge=0, le=16)
    """Tokens that the MTP layer drafts at a time. By default 4, if the model has one."""
    draft_vocab: int | None = Field(None, ge=1)
    """Drafts come from the first so many ids, and from the sequence's own tokens. That spares most of the head."""
    routing_replay: bool = False
    """Whether each token's experts are recorded, for the trainer to use in place of its own choice."""


def cache_bytes_per_token(config: ModelConfig, *, routes: bool = True) -> int:
    return bytes_per_token(
        [Layer(config, n) for n in range(config.num_hidden_layers + (config.mtp is not None))], routes=routes
    )


class Engine:
    def __init__(
        self, model: LanguageModel, config: EngineConfig, drafter: Drafter | None = None, *, recorded: bool = True
    ) -> None:
        """Without `recorded`, every step goes through the layers' Python, where hooks see it."""
        self.model, self.config, self.version = model, config, 0
        context = model.config.context_length
        affordable = available_memory() // 4 // cache_bytes_per_token(model.config)
        pages = pages_for(config.cache_tokens or max(2 * PAGE_TOKENS, min(config.max_sequences * context, affordable)))
        self.context_length = min(context, pages * PAGE_TOKENS)
        self.scheduler = Scheduler(pages, config.max_sequences, config.step_tokens, lookahead=drafter is not None)
        self.sampled_tokens, self.passes = 0, PassSums()
        self._caches = new_caches(model.layers, pages, model.device, routes=config.routing_replay)
        self._forward = RecordedDecoder(model, self._caches) if recorded else partial(model, caches=self._caches)
        self._speculator = None if drafter is None else Speculator(model, drafter, pages, config.draft_vocab)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def cache_tensors(self) -> list[Tensor]:
        """All that holds a page's content, each [pages, its size]."""
        caches = [*self._caches, *([self._speculator.cache] if self._speculator else [])]
        return [part for cache in caches for part in cache if part.numel()]

    def check(self, request: Request) -> None:
        check_tokens(request.prompt, self.model.config.vocab_size)
        if not request.prompt:
            raise InputError("the prompt is empty")
        if len(request.prompt) >= self.context_length:
            raise InputError(f"a prompt of {len(request.prompt)} tokens fills the context of {self.context_length}")
        if request.max_new_tokens < 1:
            raise InputError("max_new_tokens must be at least 1")

    def add(self, request: Request) -> Sequence:
        self.check(request)
        output = Generation(
            nuclei=[] if request.sampling.truncates or request.allowed else None,
            top_logprobs=[] if request.top_logprobs else None,
            routes=[] if self.config.routing_replay else None,
            cache_epoch=None if self.config.recompute_on_push else request.cache_epoch,
        )
        sequence = Sequence(request, list(request.prompt), output)
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        sequence.output.finish_reason = "abort"
        self.scheduler.remove(sequence)

    def update_weights(self, weights: Mapping[str, Tensor], version: int) -> None:
        self.model.update(weights)
        self.version = version
        self.scheduler.begin_epoch(version, recompute=self.config.recompute_on_push)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Run one forward pass, and return the sequences that it finished."""
        start, sampled, plan = time.perf_counter(), self.sampled_tokens, self.scheduler.plan()
        tokens, spans, outputs, due = self._lay_out(plan)
        needs_all_rows = self._speculator is not None or self.config.routing_replay
        batch = TokenBatch.of(tokens, spans, None if needs_all_rows else outputs, self.model.device)
        states = self.model.normed(self._forward(batch))
        finished = list(self._sample(due, states[outputs] if needs_all_rows else states)) if due else []
        if self.config.routing_replay:
            for sequence, _ in plan:
                record_routes(sequence, self._caches)
        if self._speculator is not None:
            self._speculator.advance(list(self._progress(plan, spans, set(due) - set(finished))), states)
        for sequence in finished:
            self.scheduler.remove(sequence)
        prefilled = sum(count for _, count in plan) - len(due)
        self.passes.add(prefilled, self.sampled_tokens - sampled, time.perf_counter() - start)
        return finished

    def _lay_out(self, plan: list[tuple[Sequence, int]]) -> tuple[list[int], list[Span], list[int], list[Sequence]]:
        """The step's tokens and spans, the rows whose logits are wanted, and the sequences that are due new tokens."""
        tokens: list[int] = []
        outputs: list[int] = []
        spans, due = [], []
        for sequence, count in plan:
            tokens += sequence.tokens[sequence.computed - count : sequence.computed]
            drafts = 0
            if sequence.computed == len(sequence.tokens):
                drafts = len(sequence.drafts)
                outputs += range(len(tokens) - 1, len(tokens) + drafts)
                tokens += [draft.token for draft in sequence.drafts]
                due.append(sequence)
            spans.append(Span(count + drafts, sequence.computed + drafts, sequence.pages))
        return tokens, spans, outputs, due

    def _sample(self, due: list[Sequence], states: Tensor) -> Iterator[Sequence]:
        """Extend each sequence, and yield those that end."""
        logits = kernels.logits(states, self.model.head)
        rows = [(one.request, len(one.tokens) + n) for one in due for n in range(len(one.drafts) + 1)]
        for row, owner in enumerate(one for one in due for _ in range(len(one.drafts) + 1)):
            if owner.request.allowed:
                allowed = torch.from_numpy(owner.request.allowed(owner.output.tokens))
                logits[row].masked_fill_(~allowed.to(logits.device), -torch.inf)
        plain = draw(
            logits, [request.sampling for request, _ in rows], [uniform(request.seed, at) for request, at in rows]
        )
        end = 0
        for sequence in due:
            request, output, drafts, sequence.drafts = sequence.request, sequence.output, sequence.drafts, []
            own, before = slice(end, end := end + len(drafts) + 1), len(sequence.tokens)
            draws = plain[own]
            if drafts:
                draws = list(verified(drafts, logits[own], draws, request.sampling.temperature, request.seed, before))
            elif request.allowed:
                draws = [draws[0]._replace(nucleus=nucleus_of(logits[own.start]))]
            has_ended = any(self._extend(sequence, drawn) for drawn in draws)
            sequence.computed = len(sequence.tokens) - 1
            output.draft_rounds += bool(drafts)
            output.accepted_drafts += len(sequence.tokens) - before - 1
            if output.top_logprobs is not None:
                for scores, drawn in zip(logits[own], draws[: len(sequence.tokens) - before], strict=False):
                    output.top_logprobs += [
                        likeliest(scores, request.sampling.temperature, drawn, request.top_logprobs)
                    ]
            if request.on_tokens:
                request.on_tokens(output)
            if has_ended:
                yield sequence

    def _progress(
        self, plan: list[tuple[Sequence, int]], spans: list[Span], going_on: set[Sequence]
    ) -> Iterator[Progress]:
        row = 0
        for (sequence, _), span in zip(plan, spans, strict=True):
            left = sequence.request.max_new_tokens - len(sequence.output.tokens)
            may_draft = sequence in going_on and not sequence.request.allowed  # A mask is known for one token ahead.
            room = min(left, self.context_length - len(sequence.tokens)) - 1 if may_draft else 0
            rows = range(row, row + span.queries - (span.length - sequence.computed))
            yield Progress(sequence, rows, min(room, self.config.draft_steps or DRAFT_STEPS))
            row += span.queries

    def _extend(self, sequence: Sequence, drawn: Draw) -> bool:
        """Returns whether the token ends the sequence."""
        request, output = sequence.request, sequence.output
        self.sampled_tokens += 1
        sequence.tokens.append(drawn.token)
        output.tokens.append(drawn.token)
        output.logprobs.append(drawn.logprob)
        output.versions.append(self.version)
        if output.nuclei is not None and drawn.nucleus is not None:
            output.nuclei.append(drawn.nucleus)
        if drawn.token in request.stop_tokens or (request.stop_when and request.stop_when(output.tokens)):
            output.finish_reason = "stop"
            return True
        return len(output.tokens) == request.max_new_tokens or len(sequence.tokens) == self.context_length
