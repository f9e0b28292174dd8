"""Run by AgileRL's own interpreter: what each of the names on standard input is, as JSON."""

import contextlib
import inspect
import json
import pkgutil
import sys


def parameters(function: object) -> list[str]:
    """Without `self`, `*args` and `**kwargs`."""
    assert callable(function)
    found = inspect.signature(function).parameters.values()
    named = (p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in named if p.name not in ("self", "cls")]


def describe(value: object) -> dict[str, list[str] | None]:
    """The parameters of the value itself, under "", and of each of a class's public members."""
    if not inspect.isclass(value):
        return {"": parameters(value) if inspect.isfunction(value) else None}
    own = [base for base in value.__mro__ if base.__module__.startswith("agilerl")]
    described = {"": parameters(value.__init__) if own else None}
    for name in sorted({name for base in own for name in vars(base) if name[0] != "_"}):
        member = getattr(value, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if is_method and member.__module__.startswith("agilerl"):
            described[name] = parameters(member)
        elif isinstance(member, property) and member.fget.__module__.startswith("agilerl"):
            described[name] = None
    return described


if __name__ == "__main__":
    found = {}
    with contextlib.redirect_stdout(sys.stderr):
        # It would otherwise hide its language algorithms unless vLLM and DeepSpeed are installed.
        vars(pkgutil.resolve_name("agilerl"))["HAS_LLM_DEPENDENCIES"] = True
        for path in json.load(sys.stdin):
            with contextlib.suppress(ImportError, AttributeError):
                found[path] = describe(pkgutil.resolve_name(path))
    json.dump(found, sys.stdout)
