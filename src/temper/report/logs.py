"""Reads a log that a run may be appending to, or may have cut back when it resumed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from temper.errors import InputError

T = TypeVar("T")
FORMAT = 1


def decoded(line: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Python writes NaN and lone surrogates, which are not JSON. They become null and "?". Raises ValueError."""
    try:
        try:
            return decoder.decode(line)
        except ValueError:
            lenient = json.loads(line, parse_constant=lambda _: None)
            return decoder.decode(json.dumps(lenient, ensure_ascii=False).encode(errors="replace"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_document(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = decoded(path.read_bytes(), msgspec.json.Decoder(dict))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} does not hold a JSON object: {error}") from None
    return document


def check_format(found: object, path: Path) -> None:
    if found != FORMAT:
        raise InputError(f"{path} has format {found!r}, and this Temper reads {FORMAT}")


class Log(Generic[T]):
    def __init__(self, path: Path, row: type[T]) -> None:
        self.path, self._decoder = path, msgspec.json.Decoder(row)
        self.damaged = self.end = 0
        self._last_line = b""

    def was_cut(self) -> bool:
        """Whether what has been read is no longer there. The file may have grown again since."""
        if not self.end:
            return False
        try:
            with self.path.open("rb") as file:
                file.seek(self.end - len(self._last_line))
                return file.read(len(self._last_line)) != self._last_line
        except OSError:
            return True

    def new_rows(self) -> Iterator[tuple[int, T]]:
        """With where each starts. A last line without its end is still being written."""
        try:
            with self.path.open("rb", buffering=1 << 20) as file:
                file.seek(self.end)
                for line in file:
                    if not line.endswith(b"\n"):
                        return
                    start, self.end, self._last_line = self.end, self.end + len(line), line
                    try:
                        row = decoded(line, self._decoder)
                    except ValueError:
                        self.damaged += bool(line.strip())
                    else:
                        yield start, row
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
