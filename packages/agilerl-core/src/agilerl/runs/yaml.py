"""Reads a user's YAML as plain data, within limits."""

import re
from pathlib import Path

import yaml

from agilerl.data.tables import read_text
from agilerl.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with aliases expanded."""
_CAUSES = {
    r"^\s*```": "is a code fence. Remove it, and the one at the end",
    r"^\s*//": "is a comment with //. Remove it, or begin it with #",
    r"^ *\t|:\t": "has a tab. Use spaces",
    r"(^|:) *\xa0": "has a no-break space, as text from a web page may. Type a space instead",
}


class _Loader(yaml.SafeLoader):
    """In YAML 1.1, 010 is eight and 12:30 is 750. Here they stay text."""

    def __init__(self, content: str, source: str) -> None:
        super().__init__(content)
        self._source, self._depth, self._values = source, 0, 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Sizes are checked on the way down, since a deep tree would overflow the stack."""
        nests = self.check_event(yaml.CollectionStartEvent)
        self._depth, self._values = self._depth + nests, self._values + 1
        if self._depth > MAX_DEPTH:
            raise UsageError(f"{self._source} nests more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise UsageError(f"{self._source} has more than {MAX_VALUES:,} values.")
        node = super().compose_node(parent, index)
        self._depth -= nests
        return node

    def _number(self, node: yaml.ScalarNode) -> int | float | str:
        if re.match(r"[-+]?(0[\d_]+$|[\d_]+:)", node.value):
            return node.value
        whole = node.tag.endswith("int")
        return self.construct_yaml_int(node) if whole else self.construct_yaml_float(node)


class _TypedLoader(_Loader):
    """Also takes 1e-3 for a number, as people and JSON do."""


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader._number)
_TypedLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read(path: Path) -> object:
    return parse(_text(path), str(path))


def key_lines(path: Path) -> dict[tuple[str, ...], int]:
    """Of a file that `read` accepts: the line of each key, by the keys that lead to it."""
    lines, pending = {}, [(tuple[str, ...](), _Loader(_text(path), str(path)).get_single_node())]
    for keys, node in pending:
        for key, child in node.value if isinstance(node, yaml.MappingNode) else ():
            lines[own := (*keys, str(key.value))] = key.start_mark.line + 1
            pending.append((own, child))
    return lines


def _text(path: Path) -> str:
    text = read_text(path, str(path), MAX_BYTES)
    # JSON may be indented with tabs, and has none in its text.
    return text.replace("\t", " ") if path.suffix.lower() == ".json" else text


def parse(content: str, source: str) -> object:
    # A run's own file states its format, and PyYAML has written the text "1e5" into it unquoted.
    stored = re.search(r"^format:", content, re.MULTILINE)
    try:
        loader = (_Loader if stored else _TypedLoader)(content, source)
        _check(root := loader.get_single_node(), source)
        return root and loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        detail = " ".join(str(error).split())
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            line = error.problem_mark.line + 1
            detail = f"line {line}: {error.problem}{_advice(content, line)}"
        raise UsageError(f"{source} is not valid YAML: {detail}") from None


def _advice(content: str, line: int) -> str:
    """The parser may only stumble some lines after the cause."""
    for number, text in reversed(list(enumerate(content.splitlines()[:line], 1))[-5:]):
        for pattern, advice in _CAUSES.items():
            if re.search(pattern, text):
                return f". Line {number} {advice}."
    return ""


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
