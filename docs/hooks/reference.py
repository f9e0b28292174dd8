"""An MkDocs hook that writes the API reference: the docstrings of the recorded public names."""

import ast
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from agilerl import protocols
from agilerl.plugins.paths import COMPAT_PATHS
from agilerl.plugins.registry import registry

ROOT = Path(__file__).resolve().parents[2]
_log = logging.getLogger("mkdocs.hooks.reference")
_RESULTS = {
    "Run": "agilerl.training.run.Run",
    "Evaluation": "agilerl.training.assessment.Evaluation",
}
_ONLY_IN_THE_MANUAL = {
    "agilerl_llm.compat.train_llm.finetune_llm_dialogue",
    "agilerl_llm.compat.train_llm.finetune_llm_reasoning",
    "agilerl_llm.compat.train_llm.finetune_llm_sft",
}
"""Any other public name without a docstring fails the build."""


class _Page(NamedTuple):
    name: str
    title: str
    pattern: str
    """It has the names for which this is found in "PUBLIC.PATH DEFINING.PATH"."""


_PAGES = (
    _Page("agilerl", "Training and results", r"^(agilerl\.)?\w+ |^agilerl\.(data\.datasets|envs)"),
    _Page("algorithms", "Algorithms", r"^agilerl\.algorithms\.\w+ agilerl\."),
    _Page("modules", "Modules", r"^agilerl\.modules\."),
    _Page("llm", "Language models", r" agilerl_llm\."),
    _Page("multi-agent", "Several agents", r" agilerl_marl\."),
    _Page("bandits", "Bandits", r" agilerl_bandits\."),
    _Page("plugin-api", "Plugin API", r"^agilerl\.plugin_api\."),
    _Page("protocols", "Protocols", r"^agilerl\.protocols\."),
    _Page("testing", "Testing", r"^agilerl\.testing\."),
    _Page("own-loop", "Your own loop", ""),
)
"""A name goes to the first that matches."""


class _Entry(NamedTuple):
    page: int
    path: str
    """By which users import it."""
    definition: griffe.Object


def on_files(files: Files, config: MkDocsConfig) -> Files:
    handler = config.plugins["mkdocstrings"].get_handler("python")  # type: ignore[attr-defined]
    options = handler.get_options({})
    entries, members = _public(lambda path: handler.collect(path, options))
    for number, page in enumerate(_PAGES):
        parts = [f"# {page.title}"]
        for _, path, definition in (entry for entry in entries.values() if entry.page == number):
            names = list(_members(definition, members[definition.path], entries))
            _require_docstring(definition)
            own = {"heading": path, "toc_label": path.rpartition(".")[2], "members": names or False}
            parts.append(f"::: {definition.path}\n    options: {json.dumps(own)}")
        text = "\n\n".join(parts)
        files.append(File.generated(config, f"reference/{page.name}.md", content=text))
    return files


def _public(
    collect: Callable[[str], griffe.Object | griffe.Alias],
) -> tuple[dict[str, _Entry], dict[str, set[str]]]:
    """By the defining path: each public object once, and the names of its recorded members."""
    record = (ROOT / "tests/public_api.txt").read_text(encoding="utf-8")
    paths = re.findall(r"(?m)^(?!agilerl )[\w.]+", record)
    paths += [f"agilerl.protocols.{name}" for name in protocols.__all__]
    paths += [f"agilerl.algorithms.{entry.name}" for _, entry in registry().entries("algorithm")]
    moved, found, members = _moved(), dict[str, _Entry](), dict[str, set[str]]()
    for path in dict.fromkeys(paths):
        owner, _, name = path.rpartition(".")
        if owner in found:
            members[found[owner].definition.path].add(name)
            continue
        definition = _defined(collect(moved.get(path) or f"{moved.get(owner, owner)}.{name}"))
        line = f"{path} {definition.path}"
        page = next(i for i, page in enumerate(_PAGES) if re.search(page.pattern, line))
        found[path] = _Entry(page, path, definition)
        members.setdefault(definition.path, set())

    def preference(entry: _Entry) -> tuple[int, int, int]:
        return entry.page, -entry.path.split(".").count(entry.definition.name), len(entry.path)

    best = {e.definition.path: e for e in sorted(found.values(), key=preference, reverse=True)}
    ordered = sorted(best.values(), key=lambda e: (e.definition.is_attribute, e.path.lower()))
    return {entry.definition.path: entry for entry in ordered}, members


def _moved() -> dict[str, str]:
    """From the public paths that have no file of their own, to where they lead."""
    moved = dict(_RESULTS)
    for module, homes in COMPAT_PATHS.items():
        for home, names in homes.items():
            moved |= {f"agilerl.{module}.{x}": f"agilerl.{home}.{x}" for x in names.split()}
    for kind, prefix in (("import_path", ""), ("algorithm", "agilerl.algorithms.")):
        moved |= {prefix + e.name: e.target.replace(":", ".") for _, e in registry().entries(kind)}
    return moved


def _defined(found: griffe.Object | griffe.Alias) -> griffe.Object:
    return found.final_target if isinstance(found, griffe.Alias) else found


def _members(owner: griffe.Object, recorded: set[str], shown: Collection[str]) -> Iterator[str]:
    """Those that the manual names, its fields and its hyperparameters, and all of a protocol's.

    What it inherits from another class in the reference is left to that one.
    """
    if not isinstance(owner, griffe.Class):
        return
    elsewhere = {b.path for kind in owner.mro() if kind.path in shown for b in (kind, *kind.mro())}
    for name, found in ({**owner.members} | owner.all_members).items():
        member = _defined(found)
        if name.startswith("_") or (member.parent and member.parent.path in elsewhere):
            continue
        is_hyperparameter = _describe_hyperparameter(member)
        is_field = isinstance(member, griffe.Attribute) and member.annotation is not None
        is_field &= member.docstring is not None or _is_record(owner)
        is_wanted = name in recorded or "abstractmethod" in member.labels
        if is_wanted or is_hyperparameter or is_field or owner.module.name == "protocols":
            _inherit_docstring(member, owner)
            yield name


def _is_record(kind: griffe.Class) -> bool:
    return "dataclass" in kind.labels or "NamedTuple" in map(str, kind.bases)


def _describe_hyperparameter(member: griffe.Object) -> bool:
    """A declaration is shown as its default, with its help as the docstring."""
    if isinstance(member, griffe.Attribute) and isinstance(call := member.value, griffe.ExprCall):
        if re.fullmatch(r"(Hyperparameter|Ratio)(\[.*\])?", str(call.function)):
            text = call.arguments[1]
            if isinstance(text, griffe.ExprName):
                text = member.modules_collection[text.canonical_path].value
            member.docstring = griffe.Docstring(ast.literal_eval(str(text)), parent=member)
        elif not str(call.function).endswith(".with_default"):
            return False
        member.value, member.labels = call.arguments[0], {"hyperparameter"}
    return "hyperparameter" in member.labels


def _inherit_docstring(member: griffe.Object, owner: griffe.Class) -> None:
    for base in (base for base in owner.mro() if member.name in base.members):
        _describe_hyperparameter(inherited := _defined(base.members[member.name]))
        member.docstring = member.docstring or inherited.docstring


def _require_docstring(definition: griffe.Object) -> None:
    """A class may have that of a base with its name, and another name that of its object."""
    if isinstance(definition, griffe.Class):
        for base in (base for base in definition.mro() if base.name == definition.name):
            definition.docstring = definition.docstring or base.docstring
    elif isinstance(value := getattr(definition, "value", None), griffe.ExprName):
        other = griffe.Docstring(f"Another name for `{value}`.")
        definition.docstring = definition.docstring or other
    if not definition.docstring and definition.path not in _ONLY_IN_THE_MANUAL:
        _log.warning("%s is public, but has no docstring.", definition.path)
