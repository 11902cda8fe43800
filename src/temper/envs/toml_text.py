"""TOML as people type it."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from temper.errors import InputError

_HINTS = {
    "[\xa0\u2000-\u200b\u202f\u3000]": "It holds a special space, as text from a web page does",
    "[\u2018\u2019\u201c\u201d]": "Quotes must be straight ones",
    r"^\s*```": "Remove the code fence",
    r'"[^"]*\\[^"]*"': "A backslash needs 'single quotes' around its text",
    r"=\s*(True|False)\b": "Write true or false",
    r"=\s*\d+,\d": "A number takes a point, and no comma",
    r"^\s*[\w.-]+\s*:": "A key is followed by =, not by :",
    r"=\s*[^\s\d\"'\[{+-]": "Text needs quotes",
}


def parse_toml(text: str) -> dict[str, Any]:
    """Raises InputError, whose message completes a sentence that starts with the file's name."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        hint = next((f". {hint}" for sign, hint in _HINTS.items() if re.search(sign, line[:1000])), "")
        raise InputError(f"is not valid TOML: {error}" + (f": {line[:80]!r}{hint}" if line else "")) from None


def with_lower_keys(value: Any, models: Sequence[type[BaseModel]]) -> Any:
    """`value` is a table for one of `models`, or a list of them. Tables of the user's own keys stay as they are.

    Raises InputError, as `parse_toml` does.
    """
    if isinstance(value, list) and models:
        return [with_lower_keys(item, models) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict) or not models:
        return value
    table: dict[str, Any] = {}
    for given, item in value.items():
        key = str(given).lower()
        fields = [model.model_fields[key] for model in models if key in model.model_fields]
        if not fields and any(model.model_config.get("extra") == "allow" for model in models):
            key = given
        if key in table:
            raise InputError(f"has the key {key} twice, in different letter case")
        table[key] = with_lower_keys(item, [model for field in fields for model in _models_in(field.annotation)])
    return table


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_origin(annotation) is dict:
        return
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
