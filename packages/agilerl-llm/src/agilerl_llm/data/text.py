"""Numbered records from JSON text.

The reader of `datasets` guesses one type for each column, which changes answers: 1 beside 2.5
becomes 1.0, "007" beside 1 becomes 7, a date becomes a timestamp, and an integer past 64 bits
fails. So the standard library reads these.
"""

import io
import json
from collections.abc import Iterator
from typing import Any

from agilerl.plugin_api import UsageError
from agilerl_llm.data.columns import Columns, listed

MAX_DEPTH = 100

Records = Iterator[tuple[int, Any]]


def too_deep(where: str) -> UsageError:
    return UsageError(f"Values are nested more than {MAX_DEPTH} deep in {where}. Flatten them.")


def json_lines(text: str, name: str) -> Records:
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield number, _parse(line.rstrip(), name, number)


def is_json_lines(text: str, suffix: str) -> bool:
    """Suffixes mislead: `Dataset.to_json("data.json")` writes one object on each line."""
    first, _, rest = text.lstrip().partition("\n")
    if suffix != ".json":
        return not first.startswith("[") or rest.startswith("[")
    try:
        return bool(rest.strip()) and isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def json_document(text: str, name: str, columns: Columns) -> Records:
    data = _parse(text, name) if text.strip() else []
    if isinstance(data, dict):
        data = _unpack(data, name, columns)
    return enumerate(data if isinstance(data, list) else [data], 1)


def _unpack(data: dict[str, Any], name: str, columns: Columns) -> list[Any]:
    """The rows in an object that holds columns, wraps a list of rows, or is the only row."""
    tables = [k for k, v in data.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1 and columns.candidates(list(data[tables[0]][0])):
        return data[tables[0]]
    if tables and not columns.candidates(list(data)):
        if len(tables) > 1:
            raise UsageError(f"There are several lists in {name}: {listed(tables)}. Keep one.")
        return data[tables[0]]
    used = {key: data[key] for key in columns.match(list(data), name).values()}
    if any(isinstance(value, str) for value in used.values()):
        return [data]
    if not all(isinstance(column, list) for column in used.values()):
        raise UsageError(
            f"The columns of {name} must be lists. Save a list of objects, one for each row "
            '(in pandas, orient="records").'
        )
    lengths = {key: len(column) for key, column in used.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"The columns of {name} differ in length: {lengths}.")
    return [dict(zip(used, row, strict=True)) for row in zip(*used.values(), strict=True)]


def _parse(text: str, name: str, line: int | None = None) -> Any:
    where = f"line {line} of {name}" if line else name
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise UsageError(
            f"Malformed JSON in line {line or error.lineno} of {name}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}, near {near!r}."
        ) from None
    except ValueError:
        raise UsageError(f"A number in {where} has too many digits. Put it in quotes.") from None
    except RecursionError:
        raise too_deep(where) from None
