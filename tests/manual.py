"""Runs a page's code blocks in order, on a tiny budget, in the working folder.

A block whose first line is a comment with a file's name is saved under it. One that begins with
`# needs a GPU` is left out, and `text` blocks are tables or output.
"""

import contextlib
import importlib.metadata
import json
import re
import shlex
import sys
import tomllib
from pathlib import Path
from unittest import mock

import yaml

import agilerl
from agilerl.cli import main
from support import ROOT, SMALL_RUN

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

_STEPS = 160
_ENVIRONMENT_RUN = SMALL_RUN | {"training.eval_steps": 4, "training.evo_steps": _STEPS // 4}
_IN_PROCESS = {"environment.vectorization": "sync"}
_LANGUAGE_RUN = {"training.evo_steps": 2, "training.eval_episodes": 4, "training.score_episodes": 4}


def blocks(page):
    text = Path(ROOT, page).read_text(encoding="utf-8")
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [(k, b) for k, b in found if k != "text" and not b.startswith("# needs a GPU")]


@contextlib.contextmanager
def tiny_budget(automatic=False):
    """Two short generations of two members.

    Compiling and starting subprocesses would take most of the time, so `engine` and
    `vectorization` are left on `auto` only if `automatic`.
    """
    train, resume, evaluate = agilerl.train, agilerl.resume, agilerl.evaluate

    def short_train(*arguments, settings=None, **options):
        from_manifest = str(arguments[0] if arguments else options["algorithm"]).endswith(".yaml")
        if not from_manifest:
            options["population"] = 2
        if options.get("seed") is None:
            options["seed"] = 0
        if not automatic:
            options["engine"] = options.get("engine") or "plain"
        if options.get("model"):
            steps, small = 16, _LANGUAGE_RUN
        elif options.get("label") or options.get("propensity"):
            steps, small = _STEPS, {"training.evo_steps": _STEPS // 4}
        elif options.get("dataset") and not (arguments[1:] or options.get("task")):
            steps, small = _STEPS, {"training.evo_steps": _STEPS}
        else:
            steps, small = _STEPS, _ENVIRONMENT_RUN | ({} if automatic else _IN_PROCESS)
        if options.get("instances") or not all(isinstance(given, str) for given in arguments):
            small = {key: value for key, value in small.items() if key != "environment.num_envs"}
        budget = {"steps": steps} | ({"epochs": None} if "epochs" in options else {})
        return train(*arguments, **options | budget, settings=(settings or {}) | small)

    with mock.patch.multiple(
        agilerl,
        train=short_train,
        resume=lambda *a, **k: resume(*a, **k | {"steps": 2 * _STEPS}),
        evaluate=lambda *a, **k: evaluate(*a, **k | {"episodes": 4}),
    ):
        yield


def run_page(page, around=None, replace=("", ""), automatic=False):
    """`around` has the sections that a part of a manifest lacks. Returns the code's globals."""
    scope = {}
    Path("examples").symlink_to(ROOT / "examples")
    with tiny_budget(automatic), mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        for kind, block in blocks(page):
            block = block.replace(*replace)
            if name := re.match(r"# (\S+\.(?:py|yaml))\n", block):
                Path(name[1]).write_text(block)
            if kind == "python":
                exec(block, scope)
            elif kind == "sh":
                for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
                    run_command(shlex.split(line, comments=True))
            elif kind == "yaml" and not name:
                Path("block.yaml").write_text(json.dumps((around or {}) | yaml.safe_load(block)))
                assert agilerl.train("block.yaml").steps
            elif not name:
                assert {"json": json.loads, "toml": tomllib.loads}[kind](block)
    return scope


def run_command(words):
    """Installing and `nox` are how the tests came to run, so only their names are checked."""
    match words:
        case ["agilerl", *arguments]:
            main(arguments)
        case ["nox", "-s", session, *_]:
            assert f"def {session}(session" in (ROOT / "noxfile.py").read_text()
        case ["pip" | "uv", *arguments]:
            offered = importlib.metadata.metadata("agilerl").get_all("Provides-Extra")
            for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= set(offered)
        case _:
            assert words in ([], ["nox"]), f"Nothing runs {words}."
