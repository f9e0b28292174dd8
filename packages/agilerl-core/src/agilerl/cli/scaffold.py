"""Writes the package of a new plugin, from the files in `template`."""

import keyword
import re
import string
from importlib import metadata, resources
from pathlib import Path

from agilerl.errors import UsageError, WriteError
from agilerl.plugins.hooks import API_VERSION
from agilerl.plugins.registry import canonical, registry

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "hooks.py": "src/$package/hooks.py",
    "algorithm.py": "src/$package/algorithm.py",
    "init.py": "src/$package/__init__.py",
    "test_contract.py": "tests/test_contract.py",
}


def write_plugin(name: str) -> Path:
    """`name` is the algorithm's. Returns the new folder, which is in the working one."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or len(name) > 64:
        raise UsageError(
            f"A name has up to 64 letters and digits, as in MyDQN or my-dqn, not {name!r}."
        )
    words = re.split("[-_]", re.sub(r"(?i)^agilerl[-_]", "", name))
    algorithm, slug = "".join(w[0].upper() + w[1:] for w in words), "-".join(words).lower()
    values = {"Algorithm": algorithm, "distribution": f"agilerl-{slug}", "slug": slug}
    values |= {"package": f"agilerl_{slug.replace('-', '_')}", "api": str(API_VERSION)}
    values["core"] = metadata.version("agilerl-core")
    template = resources.files("agilerl.cli") / "template"
    texts = {path: (template / f"{file}.txt").read_text("utf-8") for file, path in _FILES.items()}

    entries = (entry for _, entry in registry().entries("algorithm"))
    taken = {canonical(word) for entry in entries for word in (entry.name, *entry.aliases)}
    distributions = {plugin.distribution for plugin in registry().plugins} | {"agilerl-core"}
    code = re.sub(r'(?s)""".*?"""|".*?"', "", texts[_FILES["algorithm.py"]])
    is_used = keyword.iskeyword(algorithm) or algorithm in re.findall(r"(?<!\$)\b\w+", code)
    if canonical(algorithm) in taken or values["distribution"] in distributions or is_used:
        raise UsageError(f"The name {algorithm} is taken. Choose another.")
    if (folder := Path(values["distribution"])).exists():
        raise UsageError(f"{folder} already exists.")
    for path, text in texts.items():
        target = folder / string.Template(path).substitute(values)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(string.Template(text).substitute(values), "utf-8")
        except OSError as error:
            raise WriteError.of(target, error) from error
    return folder
