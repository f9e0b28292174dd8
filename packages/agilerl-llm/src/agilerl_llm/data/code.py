"""The user's own code: finding it by name, and saying what it did."""

import importlib.util
import pkgutil
import reprlib
import sys
import traceback
from pathlib import Path
from typing import Any

from agilerl.plugin_api import UsageError

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
brief = _brief.repr


def names_code(name: str) -> bool:
    source, _, attribute = name.strip().rpartition(":")
    return bool(source) and attribute.replace(".", "_").isidentifier()


def locate_code(name: str, what: str) -> str:
    """With a file's path made absolute."""
    if not names_code(name):
        raise UsageError(f"Name the {what} as FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}.")
    source, _, attribute = name.strip().rpartition(":")
    is_file = source.lower().endswith(".py")
    return f"{Path(source).expanduser().absolute() if is_file else source}:{attribute}"


def import_code(name: str, what: str) -> Any:
    """This runs its file."""
    name = locate_code(name, what)
    source, _, attribute = name.rpartition(":")
    file = Path(source) if source.lower().endswith(".py") else None
    if file and not file.is_file():
        raise UsageError(f"There is no {what} file {file}.")
    # So that it can import its neighbours, as a script does.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if file:
            spec = importlib.util.spec_from_file_location(source := f"_agilerl_{what}", file)
            assert spec is not None and spec.loader is not None
            module = sys.modules[source] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return pkgutil.resolve_name(f"{source}:{attribute}")
    except Exception as error:
        if isinstance(error, AttributeError) and error.name == attribute:
            raise UsageError(f"{file or source} has no function {attribute}.") from None
        raise UsageError(
            f"Cannot load the {what} {name}: {type(error).__name__}: {error}"
        ) from error


def raised(error: Exception, remark: str = "") -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"raised {type(error).__name__}: {error} (at {place}{remark})"
