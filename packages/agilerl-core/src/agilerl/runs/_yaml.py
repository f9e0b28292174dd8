"""Reads a user's YAML as plain data, within limits."""

from pathlib import Path
from typing import Any

import yaml

from agilerl._errors import UsageError
from agilerl._files._text import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded."""


def read(path: Path) -> Any:
    return parse(read_text(path, str(path), MAX_BYTES), str(path))


def parse(content: str, source: str) -> Any:
    try:
        _check_size(content, source)
        _check(yaml.compose(content, yaml.SafeLoader), source)
        return yaml.safe_load(content)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        detail = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            detail = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise UsageError(f"{source} is not valid YAML: {detail}") from None


def _check_size(content: str, source: str) -> None:
    """On the stream of events, since building a deep tree would itself overflow the stack."""
    depth = values = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{source} nests more than {MAX_DEPTH} levels deep.")
        values += isinstance(event, yaml.NodeEvent)
        if values > MAX_VALUES:
            raise UsageError(f"{source} has more than {MAX_VALUES:,} values.")


def _check(root: yaml.Node | None, source: str) -> None:
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(
                f"With its aliases expanded, {source} has more than {MAX_VALUES:,} values or "
                f"{MAX_DEPTH} levels."
            )
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, child in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in keys:
                        line = key.start_mark.line + 1
                        raise UsageError(f"{source}, line {line}: {key.value!r} is given twice.")
                    keys.add(key.value)
                pending += [(key, depth + 1), (child, depth + 1)]
