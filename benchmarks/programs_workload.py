"""Runs each case of tests/programs with whichever library is installed, and prints its outcome."""

import contextlib
import importlib
import json
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

import agilerl

PROGRAMS = Path(__file__).resolve().parents[1] / "tests/programs"


def allow_language_without_vllm() -> None:
    """AgileRL hides its language algorithms, and some of their own imports, unless it has vLLM."""
    if not agilerl.HAS_LLM_DEPENDENCIES:
        agilerl.HAS_LLM_DEPENDENCIES = True
        base = vars(importlib.import_module("agilerl.algorithms.core.base"))
        for module in ("utils.llm_utils", "algorithms.core.llm_ops.fused_lora"):
            base.update(vars(importlib.import_module(f"agilerl.{module}")) | base)


def outcome(case: Callable[[], None]) -> str:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            case()
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {' '.join(str(error).split()):.120}"
    return "runs"


if __name__ == "__main__":
    torch.set_num_threads(1)
    allow_language_without_vllm()
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = {
            f"{file.stem}: {name.removeprefix('run_')}": outcome(case)
            for file in sorted(PROGRAMS.glob("*.py"))
            for name, case in runpy.run_path(str(file)).items()
            if name.startswith("run_")
        }
    json.dump(outcomes, sys.stdout)
