"""The checks of an algorithm, which train on a `Probe` by the same steps as `agilerl.train`."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agilerl.engine.engine import Engine
from agilerl.engine.learner import Tensors
from agilerl.plugins.registry import registry
from agilerl.protocols import Mutation, MutationSettings, Trainable
from agilerl.testing.harness import (
    FEW_STEPS,
    TrainKeywords,
    network_objects,
    require,
    require_equal,
    train_keywords,
    trained,
    weights_of,
)
from agilerl.testing.learning import check_learns
from agilerl.testing.resumes import check_resumes
from agilerl.testing.seeds import check_seeds
from agilerl.training import api
from agilerl.training.populations import EnginePopulation


def check_mutations(algorithm: str, **options: object) -> None:
    """After each kind of mutation, every network still learns, and the agent saves and loads."""
    keywords = train_keywords(algorithm, options, population=1)
    with trained(algorithm, keywords) as population:
        rng = np.random.default_rng(0)
        for name, mutate in _mutations().items():
            for _ in range(8):
                mutate(population.members[0], rng, MutationSettings(new_layer=0.4))
            require_intact(population, keywords, f"After {name}")


def require_intact(population: Trainable, keywords: TrainKeywords, when: str) -> None:
    """Its one member learns in every network, and saves and loads whole."""
    (agent,) = population.members
    before = weights_of(agent)
    population.train(FEW_STEPS)
    require(agent.is_finite(), f"{when}, it diverges.")
    for network, weights in weights_of(agent).items():
        require(not torch.equal(weights, before[network]), f"{when}, its {network} does not learn.")
    with tempfile.TemporaryDirectory() as folder:
        agent.save_checkpoint(path := Path(folder, "agent"))
        loaded = api.load(path, **network_objects(keywords))
    require_equal(agent.state_dict(), loaded.state_dict(), f"{when}, the loaded state")


def check_clones(algorithm: str, **options: object) -> None:
    """A clone has its parent's state, and training or mutating it leaves the parent alone."""
    with trained(algorithm, train_keywords(algorithm, options, population=1)) as population:
        (parent,), rng = population.members, np.random.default_rng(0)
        before, clone = parent.state_dict(), parent.clone()
        require_equal(before, clone.state_dict(), "The clone's state")
        for mutate in _mutations().values():
            mutate(clone, rng, MutationSettings())
        population.members = [clone]
        population.train(FEW_STEPS)
        require(clone.updates > parent.updates, "The clone takes no update.")
        require_equal(
            before, parent.state_dict(), "After its clone has trained, the parent's state"
        )


def check_engines(
    algorithm: str, paths: tuple[str, ...] = ("stacked", "compiled"), **options: object
) -> None:
    """On members that differ, each path takes the plain path's updates and actions."""
    keywords = train_keywords(algorithm, options, population=3)
    with trained(algorithm, keywords) as population, _notices() as notices:
        if not isinstance(population, EnginePopulation):
            raise AssertionError("Its population does not run on the engine.")
        population.engine = recorder = _RecordingEngine(population.engine.path)
        population.train(3 * FEW_STEPS)
        members, results = population.members, {}
        for path in ("plain", *paths):
            population.engine = engine = Engine(path)
            clones = [member.clone() for member in members]
            engine.begin([clone.learner for clone in clones])
            for batches, counts in recorder.blocks[-4:]:
                engine.update(batches, counts)
            engine.end()
            results[path] = (
                list(map(weights_of, clones)),
                population.evaluate(members, 4, "score", []),
            )
            stacked = path == "plain" or engine.outlines
            refusal = " ".join([f"It cannot run on the {path} path.", *notices])
            require(stacked and engine.path == path, refusal)
    plain_weights, plain_scores = results.pop("plain")
    for path, (weights, scores) in results.items():
        require(np.allclose(plain_scores, scores, atol=1e-3), f"It acts differently when {path}.")
        for member, expected, found in zip(members, plain_weights, weights, strict=True):
            for name, start in weights_of(member).items():
                error, change = ((expected[name] - x).norm() for x in (found[name], start))
                close = error <= 0.01 * change + 1e-6
                require(close, f"Its {name} learns differently when {path}.")


@contextlib.contextmanager
def _notices() -> Iterator[list[str]]:
    """Yields a list that gains what is logged, such as why the engine has left a path."""
    log, notices = logging.getLogger("agilerl"), list[str]()

    def keep(record: logging.LogRecord) -> bool:
        notices.append(record.getMessage())
        return True

    with contextlib.ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        undo.callback(log.removeFilter, keep)
        log.setLevel(logging.INFO)
        log.addFilter(keep)
        yield notices


class _RecordingEngine(Engine):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.blocks: list[tuple[Tensors, Sequence[int]]] = []

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        self.blocks.append((batches, counts))
        super().update(batches, counts)


CHECKS = (check_learns, check_mutations, check_clones, check_resumes, check_engines, check_seeds)
"""Every check of an algorithm."""


def check_algorithm(algorithm: str, **options: Any) -> None:
    """Every one of `CHECKS`, in turn."""
    for check in CHECKS:
        check(algorithm, **options)


def _mutations() -> dict[str, Mutation]:
    return {e.name: registry().load("mutation", e.name) for _, e in registry().entries("mutation")}
