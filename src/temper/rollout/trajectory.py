"""The token side of one episode: its segments, its budgets and its calls to the engine."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from temper.chat.conversation import Conversation
from temper.chat.tokenizer import Tokenizer, TooLongError
from temper.envs.protocol import LongPrompt
from temper.episode import Episode, Segment
from temper.generation import Request, TokenGenerator
from temper.messages import Prompt, Reply
from temper.rollout.config import RolloutConfig
from temper.seeds import derive_seed


@dataclass(frozen=True)
class Policy:
    """The model as episodes see it."""

    engine: TokenGenerator
    tokenizer: Tokenizer
    config: RolloutConfig
    vocab_size: int | None = None
    """The model's, which may differ from the tokenizer's. Only agent programs need it."""

    @property
    def context_length(self) -> int:
        return min(self.engine.context_length, self.config.context_tokens or self.engine.context_length)

    @cached_property
    def request(self) -> Request:
        """A request with only those fields set that are the same in every turn."""
        stop_when = self.tokenizer.stop_when(self.config.stop) if self.config.stop else None
        request = Request((), 0, self.config.sampling, stop_tokens=self.tokenizer.stop_tokens)
        return replace(request, stop_when=stop_when, stop_strings=tuple(self.config.stop))


def opening_tokens(conversation: Conversation, prompt: Prompt, config: RolloutConfig) -> list[int]:
    """Open the conversation within `max_prompt_tokens`. Raises LongPrompt or InputError."""
    if (limit := config.max_prompt_tokens) is None:
        return conversation.open(prompt)
    with suppress(TooLongError):
        tokens = conversation.open(prompt)
        if len(tokens) <= limit or config.long_prompts == "truncate":
            return tokens[-limit:]
    raise LongPrompt(f"the prompt is longer than rollout.max_prompt_tokens, which is {limit:,}")


class TrajectoryBuilder:
    """Writes the segments and the transcript of `episode`. Sampled ids are appended, and never tokenized again."""

    def __init__(self, policy: Policy, episode: Episode, prompt: Prompt, seed: int) -> None:
        self._policy, self._config, self._episode, self._seed = policy, policy.config, episode, seed
        self._conversation = Conversation(
            policy.tokenizer, episode.tools or None, self._config.template_options, policy.context_length
        )
        self._reserve = self._config.compaction.reserve(policy.context_length, self._config.max_new_tokens)
        self._sampled = self._observed = 0
        self._cache_epoch: int | None = None
        self._begin_segment(opening_tokens(self._conversation, prompt, self._config))
        self._head = self._config.compaction.head(self._conversation.history)
        self._first_turn = len(self._conversation.history)
        episode.transcript = self._conversation.messages

    @property
    def room(self) -> int:
        """How many more tokens the context holds."""
        return self._policy.context_length - len(self._segment.tokens)

    @property
    def budget(self) -> int:
        """How many tokens the policy may sample before something stops it."""
        limit = self._config.max_episode_tokens or sys.maxsize
        return min(self.room, limit - self._sampled, self._response_left)

    @property
    def _response_left(self) -> int:
        return (self._config.max_response_tokens or sys.maxsize) - self._sampled - self._observed

    async def generate(self, summary_tokens: int | None = None) -> Reply:
        """Sample the next reply. With `summary_tokens` it is a summary, which stop strings do not end."""
        segment, start = self._segment, len(self._segment.tokens)
        end = start + min(summary_tokens or self._config.max_new_tokens, self.budget)
        common = self._policy.request
        if summary_tokens:
            common = replace(common, stop_when=None, stop_strings=())
        reason = "abort"
        while reason == "abort" and len(segment.tokens) < end:  # An aborted request goes on with what it has left.
            request = replace(
                common,
                prompt=tuple(segment.tokens),
                max_new_tokens=end - len(segment.tokens),
                seed=self._segment_seed,
                cache_epoch=self._cache_epoch,
                routes_from=len(segment.routes or ()),
            )
            generation = await self._policy.engine.generate(request)
            segment.act(generation)
            self._episode.draft_rounds += generation.draft_rounds
            self._episode.accepted_drafts += generation.accepted_drafts
            reason, self._cache_epoch = generation.finish_reason, generation.cache_epoch
        self._sampled += len(segment.tokens) - start
        return self._conversation.reply(segment.tokens[start:], truncated=reason != "stop")

    async def observe(self, observation: Prompt, *, may_compact: bool) -> bool:
        """Append an observation, after compacting the context if it is nearly full. False if there is no room."""
        conversation = self._conversation
        cost = conversation.cost(observation)
        if cost >= min(self._policy.context_length, self._response_left):  # No summary would make room.
            conversation.messages += conversation.as_messages(observation)
            return False
        self._observed += cost
        may_compact &= self._episode.compactions < self._config.compaction.max_compactions
        if may_compact and self.room - cost < self._reserve and self._can_summarize():
            return await self._compact(observation)
        tokens = conversation.observe(observation)
        if len(tokens) >= self.room:
            return False
        if self._config.thinking == "interleaved" and self._has_stale_reasoning():
            self._begin_segment(conversation.clear_reasoning())
        else:
            self._segment.observe(tokens)
        return True

    def _has_stale_reasoning(self) -> bool:
        history = self._conversation.history
        return history[-1]["role"] == "user" and any(message.get("reasoning_content") for message in history)

    def _begin_segment(self, tokens: list[int]) -> None:
        self._segment = Segment()
        self._segment.observe(tokens)
        self._episode.segments.append(self._segment)
        self._segment_seed, self._cache_epoch = derive_seed(self._seed, len(self._episode.segments)), None

    def _can_summarize(self) -> bool:
        return self.budget > 0 and self.room > self._conversation.cost([], self._config.compaction.request_message())

    async def _compact(self, observation: Prompt) -> bool:
        """Have the policy write a summary, and begin a new segment from it. False if even that does not fit."""
        config, conversation = self._config.compaction, self._conversation
        request, limit = config.request_message(), config.summary_budget(self._policy.context_length)
        observed = conversation.as_messages(observation)
        turns = [*conversation.history[self._first_turn :], *observed]
        # An observation that would crowd out the summary is first seen in the new context, which must then keep it.
        seen = conversation.cost(observation, request) + limit <= self.room
        if not seen:
            conversation.messages += observed
        self._segment.observe(conversation.observe(observation if seen else [], request))
        summary = await self.generate(summary_tokens=limit)
        resume = config.resume_message(summary.content)
        conversation.messages.append(resume)
        self._episode.compactions += 1
        tokens = None
        for tail in config.tails(turns, at_least=0 if seen else 1):
            try:
                tokens = conversation.restart([*self._head, resume, *tail])
            except TooLongError:
                continue
            if self._policy.context_length - len(tokens) >= self._reserve:
                break
        if tokens is None or len(tokens) >= self._policy.context_length:
            return False
        self._first_turn = len(self._head) + 1
        self._begin_segment(tokens)
        return True
