"""One episode's conversation: turns messages into token ids to append, and sampled ids into replies."""

import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Any

from temper.chat import reasoning
from temper.chat.checks import checked_messages
from temper.chat.prompt import options_for, tools_for
from temper.chat.renderer import RenderedPrompt, Renderer, without_reasoning
from temper.chat.tokenizer import Tokenizer, TooLongError
from temper.chat.tool_parsers import ParsedCalls
from temper.errors import InputError
from temper.messages import Message, Prompt, Reply, Tool, ToolCall


class Conversation:
    """Call `open`, then `reply` and `observe` in turns. The caller keeps the ids, and only ever appends to them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tools: Sequence[Tool] | None = None,
        template_options: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
    ) -> None:
        """A prompt or an observation far beyond `max_tokens` raises TooLongError, before it is tokenized."""
        self.messages: list[Message] = []
        """The transcript. In a plain-text conversation, prompt and observations are the user's."""
        self.history: list[Message] = []
        """The messages that the present context holds."""
        self._tokenizer = tokenizer
        self._tools = tools
        self._template_options = template_options
        self._max_tokens = max_tokens
        self._renderer: Renderer | None = None  # Plain text has none.
        self._call_numbers = count()
        self._awaits: str = "open"
        self._prefill = ""
        self._stop_token: int | None = None
        self._cut_in_reasoning = False
        self._bridged: tuple[list[Message], RenderedPrompt] | None = None

    def open(self, prompt: Prompt) -> list[int]:
        """The ids of the first context."""
        self._require("open")
        self._tools = tools_for(prompt, self._tools)
        self._template_options = options_for(prompt, self._template_options)
        if not isinstance(prompt, str):
            messages = checked_messages(prompt)
            self._renderer = Renderer(self._tokenizer, self._tools, self._template_options, self._max_tokens)
            return self._await_reply(messages, self._renderer.opening(messages))
        if self._tools:
            raise InputError("tools need a prompt of messages, not plain text")
        if not (ids := self._tokenizer.encode(prompt, max_tokens=self._max_tokens)):
            raise InputError("the prompt is empty")
        return self._await_reply([_from_user(prompt)], RenderedPrompt(ids, ""))

    def reply(self, sampled_ids: Sequence[int], truncated: bool) -> Reply:
        """Records and parses the policy's turn. Nothing that the policy samples makes this raise."""
        self._require("reply")
        ids = tuple(sampled_ids)
        self._stop_token = ids[-1] if ids and ids[-1] in self._tokenizer.stop_tokens else None
        without_stop = ids if self._stop_token is None else ids[:-1]
        text = self._tokenizer.decode(without_stop)
        reply = Reply(text, ids, truncated, content=text)
        if self._renderer:
            reply = self._parsed(reply, without_stop, self._renderer)
        self._record([assistant_message(reply.content, reply.reasoning, reply.tool_calls)])
        self._awaits = "observe"
        return reply

    def as_messages(self, observation: Prompt) -> list[Message]:
        if isinstance(observation, str):
            return [_from_user(observation)]
        if observation and not self._renderer:
            raise InputError("a conversation that opened with plain text takes text, not messages")
        return checked_messages(observation)

    def observe(self, observation: Prompt, *more: Message) -> list[int]:
        """The ids to append after the sampled ones, up to the next generation prompt."""
        self._require("observe")
        messages = [*self.as_messages(observation), *more]
        return self._await_reply(messages, self._bridge(messages))

    def cost(self, observation: Prompt, *more: Message) -> int:
        """How many ids `observe` would return. For an observation that it would refuse, more than any context holds."""
        try:
            return len(self._bridge([*self.as_messages(observation), *more]).ids)
        except TooLongError:
            return sys.maxsize

    def restart(self, history: Sequence[Message]) -> list[int]:
        """The whole context of a new segment that holds `history`. The transcript stays as it is.

        The template renders it afresh, so these ids are context, not actions.
        """
        self.history = list(history)
        if self._renderer:
            return self._await_reply([], self._renderer.opening(self.history))
        return self._await_reply(
            [], RenderedPrompt(self._tokenizer.encode(_joined(history), max_tokens=self._max_tokens), "")
        )

    def clear_reasoning(self, keep: int = 0) -> list[int]:
        """Restart without the reasoning of all but the last `keep` turns. Call it where `reply` is due."""
        self._require("reply")
        if not self._renderer:
            raise InputError("reasoning can be cleared in a chat only, not in plain text")
        turns = [index for index, message in enumerate(self.history) if message["role"] == "assistant"]
        start = turns[-keep:][0] if keep > 0 and turns else len(self.history)
        return self.restart([*map(_cleared, self.history[:start]), *self.history[start:]])

    def _bridge(self, messages: list[Message]) -> RenderedPrompt:
        """The last result is kept, since an observation's `cost` is asked just before it is observed."""
        if self._bridged is None or self._bridged[0] != messages:
            self._bridged = messages, self._render_bridge(messages)
        return self._bridged[1]

    def _render_bridge(self, messages: list[Message]) -> RenderedPrompt:
        if not self._renderer:
            return RenderedPrompt(self._tokenizer.encode_continuation(_joined(messages), self._max_tokens), "")
        return self._renderer.bridge(self.history[-1], self._stop_token, messages, self._cut_in_reasoning)

    def _record(self, messages: list[Message]) -> None:
        self.messages += messages
        self.history += messages
        self._bridged = None

    def _require(self, call: str) -> None:
        if self._awaits != call:
            raise RuntimeError(f"the conversation awaits {self._awaits}()")

    def _await_reply(self, messages: list[Message], context: RenderedPrompt) -> list[int]:
        self._record(messages)
        self._prefill = context.prefill
        self._awaits = "reply"
        return context.ids

    def _parsed(self, reply: Reply, ids: Sequence[int], renderer: Renderer) -> Reply:
        chat_format, markup = renderer.format, renderer.format.markup
        stream = chat_format.reasoning_parser.stream(self._prefill)
        thought, answer = stream.feed(markup.text(ids, self._tokenizer.decode), last=True)
        self._cut_in_reasoning = self._stop_token is None and stream.is_open
        parsed = chat_format.tool_parser.parse(answer, renderer.schemas) if self._tools else ParsedCalls(answer)
        calls = (
            ToolCall(f"call_{next(self._call_numbers)}", name, markup.restored(arguments))
            for name, arguments in parsed.calls
        )
        return replace(
            reply,
            content=markup.restored(parsed.content),
            reasoning=markup.restored(thought) if stream.has_reasoning else None,
            tool_calls=tuple(calls),
            call_errors=tuple(markup.restored(parsed.errors)),
            cut_in_reasoning=stream.is_open,
        )


def _from_user(text: str) -> Message:
    return {"role": "user", "content": text}


def _joined(messages: Sequence[Message]) -> str:
    return "".join(message["content"] for message in messages)


def assistant_message(content: str, reasoning_content: str | None, tool_calls: Sequence[ToolCall]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning_content is not None:
        message["reasoning_content"] = reasoning_content
    if tool_calls:
        message["tool_calls"] = [  # Copied, because a tool may change its arguments.
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": deepcopy(call.arguments)}}
            for call in tool_calls
        ]
    return message


def _cleared(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    return without_reasoning(message) | {"content": reasoning.split(message["content"])[1]}
