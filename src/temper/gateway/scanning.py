"""Small filters for text that arrives in pieces. Each holds back only what later text could change."""

from collections.abc import Sequence

from temper.chat.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MOST_HELD, _ENOUGH_HELD = 32, 8
"""Tokens. A character has at most 4 bytes."""


class Decoder:
    """Ids to text, never splitting a character."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """Some tokenizers drop the space at the head of a text, so they need to see what came `before`."""
        self._decode, self._has_text = tokenizer.decode, tokenizer.has_text
        self._window = [] if _REPLACEMENT in self._decode(before) else list(before)
        self._boundary, self._sent = len(self._window), len(self._decode(self._window))

    def feed(self, token: int) -> str:
        if not self._has_text(token):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_REPLACEMENT)[self._sent :]
        self._sent += len(new)
        if new and self._sent == len(text):
            del self._window[: self._boundary]
            self._boundary, self._sent = len(self._window), len(self._decode(self._window))
        elif len(self._window) > _MOST_HELD and self._sent < len(text):
            # Bytes that never end in a whole character. Only the last one may yet become another.
            new += text[self._sent : -1]
            del self._window[:-_ENOUGH_HELD]
            self._boundary, self._sent = 0, len(self._decode(self._window)) - 1
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._sent :]


class Until:
    """Passes text on up to the first of some markers."""

    def __init__(self, *markers: str) -> None:
        self._markers = markers
        self.found: str | None = None
        self.held = ""
        """What may be a marker's start or, once one is found, what follows it."""

    def feed(self, text: str) -> str:
        text = self.held + text
        if found := [(at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]:
            at, self.found = min(found)
            self.held = text[at + len(self.found) :]
            return text[:at]
        at = min((_overlap(text, marker) for marker in self._markers), default=len(text))
        self.held = text[at:]
        return text[:at]

    def flush(self) -> str:
        return "" if self.found else self.held


def _overlap(text: str, marker: str) -> int:
    """Where the longest end of `text` that starts `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class Stripper:
    """`str.strip` of all that it is fed."""

    def __init__(self, characters: str | None = None, *, left: bool = True, right: bool = True) -> None:
        self._characters, self._left, self._right = characters, left, right
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self._left:
            text = text.lstrip(self._characters)
            self._left = not text
        if not (shown := text.rstrip(self._characters) if self._right else text):
            self._held.append(text)
            return ""
        held, self._held = self._held, [text[len(shown) :]]
        return "".join(held) + shown
