"""A model's tokenizer, with its chat templates and the tokens that stop a turn."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import tokenizers

from temper.chat.control import ControlTokens
from temper.chat.dialect import Dialect
from temper.chat.effort import reads_effort, with_effort_line
from temper.chat.files import FILES, TokenizerFiles, read_folder, write_templates
from temper.chat.template import Template
from temper.errors import InputError

__all__ = ["FILES", "Tokenizer"]

_SURROGATE = re.compile("[\ud800-\udfff]")
_REPLACEMENT = "\ufffd"


class Tokenizer:
    """Never changes once loaded, so threads may share it."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files, self._backend = files, files.backend
        self.controls = ControlTokens(self._backend, "".join(files.templates.values()))
        self._dialects = {
            name: Dialect.probe(Template(source, files.named_tokens), self.controls.ids)
            for name, source in files.templates.items()
            if name in ("default", "tool_use")
        }
        turn_ends = [self.controls.ids[end] for dialect in self._dialects.values() for end in dialect.ends]
        self.stop_tokens = frozenset(files.eos_ids + turn_ends)
        self.eos_token = next(iter(files.eos_ids), None)
        self.template_fingerprint = hashlib.sha256(repr(sorted(files.templates.items())).encode()).hexdigest()[:16]
        self.has_template = "default" in self._dialects
        # SentencePiece models put a space before any text, which is wrong for text that continues other text.
        self._adds_space = "".join(self._backend.encode("a", add_special_tokens=False).tokens) != "a"

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(read_folder(Path(folder)))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        return hashlib.sha256(repr(sorted(self._backend.get_vocab().items())).encode()).hexdigest()[:16]

    @cached_property
    def reads_effort(self) -> bool:
        """Whether the template's option `reasoning_effort` reaches the prompt."""
        return self.has_template and all(map(reads_effort, self._dialects.values()))

    def with_effort(self) -> Self:
        """This tokenizer, with templates that read `reasoning_effort`."""
        if not self.has_template:
            raise InputError("effort levels go in the chat template, and the model has none")
        changed = {
            name: with_effort_line(self._files.templates[name], dialect)
            for name, dialect in self._dialects.items()
            if not reads_effort(dialect)
        }
        return type(self)(replace(self._files, templates=self._files.templates | changed)) if changed else self

    def save_templates(self, folder: Path) -> None:
        write_templates(self._files.templates, folder)

    @property
    def size(self) -> int:
        return max(map(int, self._backend.get_vocab().values())) + 1

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """For reading only."""
        return self._backend

    def dialect(self, with_tools: bool = False) -> Dialect:
        if not self.has_template:
            raise InputError("the model has no chat template, so it takes text prompts only, not messages")
        return self._dialects["tool_use" if with_tools and "tool_use" in self._dialects else "default"]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text that starts a context, with the BOS token if the model uses one."""
        text = _SURROGATE.sub(_REPLACEMENT, text)  # JSON and undecodable bytes bring lone ones, which are not UTF-8.
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a text that follows other ids."""
        if self._adds_space:
            lead = self.encode("\n", add_special_tokens=False)
            ids = self.encode("\n" + text, add_special_tokens=False)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self.encode(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Skips special tokens, but never the tags of reasoning and tool calls, which a few models flag as special."""
        shown = [token for token in ids if token not in self.controls.hidden]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def has_text(self, token: int) -> bool:
        return token not in self.controls.hidden and self._backend.id_to_token(token) is not None

    def stop_when(self, strings: Iterable[str]) -> Callable[[Sequence[int]], bool]:
        """A test, to be called after each token, of whether the output has just come to contain one of `strings`."""
        wanted = (strings,) if isinstance(strings, str) else tuple(strings)
        if "" in wanted:
            raise InputError("a stop string cannot be empty")
        if not wanted:
            return lambda _: False
        # A token holds at least a byte. One more, because decoders may strip the first token's space.
        window = max(len(string.encode(errors="replace")) for string in wanted) + 1

        def stops(output: Sequence[int]) -> bool:
            text = self._decode_end(output, window)
            return any(string in text for string in wanted)

        return stops

    def _decode_end(self, ids: Sequence[int], count: int) -> str:
        """The last `count` tokens that have text, and up to 3 more so as to start at a whole character."""
        last = list(islice(filter(self.has_text, reversed(ids)), count + 3))[::-1]
        for length in range(count, count + 4):
            text = self.decode(last[-length:])
            if not text.startswith(_REPLACEMENT):
                break
        return text
