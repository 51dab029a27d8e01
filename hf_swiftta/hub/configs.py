"""JSON configs as Windows and editors save them. transformers and peft read plain UTF-8 alone, so they get a copy."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, FiniteFloat, TypeAdapter, ValidationError

#: 8, 8.0 and "8" are one number.
Number = Annotated[FiniteFloat, AfterValidator(lambda value: int(value) if value.is_integer() else value)]


def parse(content: bytes) -> Any:
    """Raises `ValueError` for what is not JSON, or gives one key two values."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs) and (twice := [key for key, value in pairs if found[key] != value]):
            raise ValueError(f"the key {twice[0]!r:.80} stands twice")
        return found

    try:
        return json.loads(content, object_pairs_hook=unambiguous)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error}, at {error.doc[error.pos : error.pos + 20]!r}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def read(path: Path) -> dict[str, Any]:
    try:
        content = parse(path.read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{path} is not valid JSON: {error}. Save it as UTF-8, with no comments and no comma after a last item."
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds {content!r:.60}, but must hold a JSON object. Restore it from a copy.")
    return content


def typed(settings: Mapping[str, Any], types: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The settings, with those in `types` converted. Otherwise a library would take the text "false" for true."""
    converted = dict(settings)
    for key in (key for key in types if key in settings):
        try:
            converted[key] = TypeAdapter(types[key]).validate_python(settings[key])
        except ValidationError as error:
            fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
            raise ValueError(f"{where}: {key} has {fault['input']!r:.80}. {fault['msg']}. Correct it.") from None
    return converted


@contextmanager
def copied(files: Mapping[str, Mapping[str, Any]]) -> Iterator[Path]:
    """A temporary folder that holds these configs, by their file names."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).write_text(json.dumps(content))
        yield Path(scratch)
