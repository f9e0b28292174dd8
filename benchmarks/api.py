"""Each name, member and keyword that AgileRL 2.7.1 documents, beside ours.

    python benchmarks/api.py --peer PATH/TO/python [--source UNPACKED_SDIST]

Documented means named by an autodoc directive, or imported by its docs, README, demos or
benchmarks, and present in the peer. A class counts with all its public members. Without `--source`,
pip fetches the source distribution. It fails if anything is neither supported nor refused with
advice. `nox -s api` builds the peer's environment first.
"""

import argparse
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import tarfile
import tempfile
import types
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from api_examples import examples

from agilerl.algorithms.hyperparameter import attributes
from agilerl.compat.keywords import Only
from agilerl.plugins.translation import UnsupportedError, rules_for

VERSION = "2.7.1"
OUTCOMES = ("supported", "in part", "refused with advice", "missing")
SUPPORTED, LIMITED, REFUSED, MISSING = OUTCOMES
Members = dict[str, list[str] | None]
"""The keywords of a value itself, under "", and of each of its members."""


def fetch_source(folder: str) -> Path:
    wanted = ["--no-deps", "--no-binary", "agilerl", f"agilerl=={VERSION}"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-qd", folder, *wanted], check=True)
    with tarfile.open(Path(folder, f"agilerl-{VERSION}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return Path(folder, f"agilerl-{VERSION}")


def documented_names(source: Path) -> list[str]:
    patterns = ("README.md", "docs/**/*.rst", "demos/**/*.py", "benchmarking/*.py")
    text = "\n".join(f.read_text(encoding="utf-8") for p in patterns for f in source.glob(p))
    names = set(re.findall(r"\.\. auto\w+:: *(agilerl\S+)", text))
    for module, listed in re.findall(r"from (agilerl[\w.]*) import (\([^)]*\)|.*)", text):
        names |= {f"{module}.{n}" for n in re.findall(r"\w+", re.sub(r"#.*| as \w+", "", listed))}
    return sorted(names)


def describe_in(peer: str, names: list[str]) -> dict[str, Members]:
    command = [peer, str(Path(__file__).with_name("api_peer.py"))]
    done = subprocess.run(command, input=json.dumps(names), stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return json.loads(done.stdout)


def own_keywords(kind: type | None, method: str, function: object) -> set[str]:
    """With those of whatever it hands `**options` to."""
    callees = [function]
    if kind and method in ("__init__", "load", "population"):
        callees += [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    if method == "finetune_llm_multiturn":
        callees.append(pkgutil.resolve_name("agilerl.training.train_llm.finetune_llm_reasoning"))
    named = {name for f in callees if callable(f) for name in inspect.signature(f).parameters}
    return named | set(attributes(kind) if kind and method == "__init__" else ())


def keyword_outcome(kind: type | None, method: str, function: object, keyword: str) -> str:
    """A keyword that has a rule is tried, with a value that nothing could honour."""
    rule = rules_for(kind, "__init__" if method == "population" else method).get(keyword)
    if rule is None:
        return SUPPORTED if keyword in own_keywords(kind, method, function) else MISSING
    assert callable(function)
    try:
        function(*[1] * (method == "population"), **{keyword: ...})
    except UnsupportedError:
        return REFUSED if isinstance(rule, Only) and not rule.values else LIMITED
    except (TypeError, ValueError, AttributeError) as error:
        if f"unexpected keyword argument {keyword!r}" in str(error):
            return MISSING
    if isinstance(rule, Only):  # it is explicit, and so its call needs more arguments
        return LIMITED if keyword in own_keywords(kind, method, function) else MISSING
    return SUPPORTED


def refuses_subclasses(kind: type) -> bool:
    try:
        types.new_class("Subclass", (kind,))
    except (UnsupportedError, TypeError) as error:
        return isinstance(error, UnsupportedError)
    return False


def compare(path: str, members: Members, instances: list[object]) -> Iterator[tuple[str, ...]]:
    """Rows of a sort of thing, its outcome, and its name."""
    try:
        value = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        yield "Names", REFUSED if isinstance(error, UnsupportedError) else MISSING, path
        return
    kind = value if inspect.isclass(value) else None
    is_sealed = kind is not None and refuses_subclasses(kind)
    yield "Names", LIMITED if is_sealed else SUPPORTED, path
    for keyword in members[""] or ():
        outcome = keyword_outcome(kind, "__init__" if kind else value.__name__, value, keyword)
        yield "Keywords", REFUSED if is_sealed else outcome, f"{path}({keyword}=)"
    for member, keywords in list(members.items())[1:]:
        exact = [x for x in instances if type(x) is value]
        instance = next(iter(exact or [x for x in instances if isinstance(x, value)]), instances[0])
        try:
            found = getattr(instance, member)
        except AttributeError as error:
            outcome = REFUSED if isinstance(error, UnsupportedError) else MISSING
            yield "Members", outcome, f"{path}.{member}"
            continue
        yield "Members", SUPPORTED, f"{path}.{member}"
        for keyword in keywords or ():
            outcome = keyword_outcome(type(instance), member, found, keyword)
            yield "Keywords", outcome, f"{path}.{member}({keyword}=)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help=f"an interpreter that has AgileRL {VERSION}")
    parser.add_argument("--source", type=Path, help="its unpacked source distribution")
    parser.add_argument("--list", choices=OUTCOMES, default=MISSING, help="which to name")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = documented_names(options.source or fetch_source(folder))
    report(describe_in(options.peer, names), options.list)


def report(described: dict[str, Members], listed: str) -> None:
    instances = examples()
    rows = [row for item in described.items() for row in compare(*item, instances)]
    counts = Counter(row[:2] for row in rows)
    print(f"| | {' | '.join(map(str.capitalize, OUTCOMES))} |\n{'|---' * 5}|")
    for sort in ("Names", "Members", "Keywords"):
        print(f"| {sort} | {' | '.join(f'{counts[sort, o]:,}' for o in OUTCOMES)} |")
    print(*(name for _, outcome, name in rows if outcome == listed), sep="\n")
    sys.exit(any(outcome == MISSING for _, outcome, _ in rows))


if __name__ == "__main__":
    main()
