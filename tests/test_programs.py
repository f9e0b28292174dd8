"""Programs for AgileRL 2.7. `benchmarks/programs.py` runs the same ones on AgileRL itself."""

import functools
import re
import runpy

import pytest

from support import ROOT

CASES = [
    (file.stem, name)
    for file in sorted(ROOT.glob("tests/programs/*.py"))
    for name in re.findall(r"^def (run_\w+)", file.read_text(encoding="utf-8"), re.MULTILINE)
]


@functools.cache
def program(name):
    return runpy.run_path(str(ROOT / f"tests/programs/{name}.py"))


@pytest.mark.parametrize(("file", "case"), CASES)
def test_a_program_runs_and_its_own_assertions_hold(file, case):
    program(file)[case]()
