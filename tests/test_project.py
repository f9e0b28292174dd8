"""What the project promises beyond its code: its public names and its examples."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
import tomllib
import typing
from pathlib import Path

import click

import agilerl
from agilerl import plugin_api
from agilerl.cli.commands import command
from agilerl.plugins.paths import COMPAT_PATHS
from agilerl.plugins.registry import registry
from support import ROOT, python

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py")]
CODE = [
    code
    for page in MANUAL
    if page.name != "architecture.md" and (text := page.read_text(encoding="utf-8"))
    for code in ([text] if page.suffix == ".py" else re.findall(r"(?s)```.*?```|`[^`]*`", text))
]
SHOWN = set(re.findall(r"\w+", " ".join(CODE)))
"""The words that the manual and its examples set as code."""


def signature(function):
    """Without annotations, whose spelling depends on the versions of other libraries."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def describe(path, value):
    """Of a class's members, only those that the manual names."""
    if inspect.isfunction(value):
        yield f"{path}{signature(value)}"
    elif inspect.isclass(value):
        own = inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", False)
        yield f"{path}{signature(value.__init__) if own else ''}"
        ours = [base for base in value.__mro__ if base.__module__.startswith("agilerl")]
        for name in sorted({name for base in ours for name in vars(base)} & SHOWN):
            if name[0] != "_" and hasattr(value, name):
                member = getattr(value, name)
                is_method = inspect.isroutine(member) and callable(member)
                yield f"{path}.{name}{signature(member) if is_method else ''}"
    else:
        yield path


def public_values():
    """What the package, its documented modules and the plugins' import paths list in `__all__`."""
    modules = [found.name for found in pkgutil.walk_packages(agilerl.__path__, "agilerl.")]
    modules += [f"agilerl.{path}" for path in COMPAT_PATHS]
    added = [entry.name for _, entry in registry().entries("import_path")]
    for name in ["agilerl", *sorted({*modules, *added} - {"agilerl.__main__"})]:
        found = pkgutil.resolve_name(name)
        if inspect.ismodule(found):
            yield from ((f"{name}.{a}", getattr(found, a)) for a in getattr(found, "__all__", []))
        else:
            yield name, found


def public_api():
    homes = {}
    shown = [(path, value) for path, value in public_values() if path.split(".")[-1] in SHOWN]
    for path, value in sorted(shown, key=lambda item: len(item[0])):
        if inspect.isclass(value):
            homes.setdefault(value, path)
    for path, value in shown:
        if inspect.isclass(value) and homes[value] != path:
            yield f"{path} is {homes[value]}"
        else:
            yield from describe(path, value)
    results = [typing.get_type_hints(call)["return"] for call in (agilerl.train, agilerl.evaluate)]
    yield from (line for kind in results for line in describe(kind.__name__, kind))
    for name, subcommand in command.commands.items():
        parameters = subcommand.get_params(click.Context(subcommand, help_option_names=[]))
        yield " ".join(["agilerl", name, *(parameter.opts[0] for parameter in parameters)])


def test_the_public_api_is_the_recorded_one():
    """After adding to it on purpose, run with UPDATE_PUBLIC_API=1. Nothing may be taken away."""
    current = list(public_api())
    if os.environ.get("UPDATE_PUBLIC_API"):
        SNAPSHOT.write_text("\n".join(current) + "\n")
    assert current == SNAPSHOT.read_text().splitlines()


def test_the_plugin_api_shows_editors_the_names_that_it_has():
    tree = ast.parse(inspect.getsource(plugin_api))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    imported = {alias.name: node.module for node in block.body for alias in node.names}
    assert imported.keys() - {"PathLike", "State"} == {*plugin_api.__all__} - {"read_agent"}
    for name in imported.keys() & plugin_api.__all__:
        assert getattr(plugin_api, name) is pkgutil.resolve_name(f"{imported[name]}:{name}")


def test_plugins_import_only_public_names_of_the_core():
    files = set(ROOT.glob("packages/*/src/**/*.py")) - set(ROOT.glob("packages/*-core/**/*.py"))
    files |= set(ROOT.glob("examples/plugin/src/**/*.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    used = {
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "agilerl"
        for alias in node.names
    }
    assert used
    for module, name in used:
        assert "._" not in module and name in importlib.import_module(module).__all__


def test_all_distributions_have_one_local_version():
    """An index refuses local versions, so no stranger's package can satisfy the pins."""
    files = [ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")]
    (version,) = {tomllib.loads(file.read_text())["project"]["version"] for file in files}
    assert "+" in version


EXAMPLES = """
import contextlib, io, multiprocessing, runpy, sys

multiprocessing.set_start_method("spawn")
scripts, sys.argv[1:] = sys.argv[1:], ["80"]
for script in scripts:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script, run_name="__main__")
    assert output.getvalue(), f"{script} has printed nothing."
"""


def test_the_examples_run_under_spawn():
    """In one interpreter, since importing torch takes longer than any of them."""
    scripts = sorted(ROOT.glob("examples/*.py"))
    assert scripts
    python("-c", EXAMPLES, *scripts)
