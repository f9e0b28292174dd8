"""The checks, which train on a `Probe` through the same steps as `agilerl.train`."""

import contextlib
import functools
import pkgutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.engine.engine import Engine
from agilerl.engine.learner import Tensors
from agilerl.envs.spaces import flatten
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, Mutation, MutationSettings, Trainable
from agilerl.runs.folder import RunFolder
from agilerl.testing.probe import Probe
from agilerl.training import api
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords
from agilerl.training.populations import EnginePopulation, EpisodicPopulation

_OBSERVATIONS = spaces.Box(-1, 1, (3,))
_ACTIONS = spaces.Discrete(3, start=1), spaces.Box(1, 5, (2,))
_PASSING_SCORE = 0.85
_ENV_SETTINGS = {"environment.num_envs": 6, "environment.vectorization": "sync"}
_FEW_STEPS = 96
"""Each member's steps in a generation, where learning does not matter."""


def check_learns(algorithm: str, **options: object) -> None:
    """One agent nearly solves the probe task with legal actions, and so does its saved copy."""
    settings = {"training.score_episodes": 30}
    keywords = _train_keywords(
        algorithm, options, settings, population=1, steps=6_000, target=_PASSING_SCORE + 0.03
    )
    with tempfile.TemporaryDirectory() as folder:
        run = api.train(algorithm, **keywords, out=folder, progress=False)
        _require(
            run.score >= _PASSING_SCORE, f"It scores {run.score:.2f} on the probe, whose best is 1."
        )
        agent, env = api.load(folder, **_networks(keywords)), keywords["task"]()
    total = 0.0
    for seed in range(10):
        observation, done = env.reset(seed=seed)[0], False
        getattr(agent, "reset_memory", lambda: None)()
        while not done:
            observation, reward, ends, *_ = env.step(agent.act(observation))
            total += statistics.fmean(flatten(reward).values()) / 10  # over any players
            done = all(flatten(ends).values())
    _require(
        total >= _PASSING_SCORE - 0.1, f"Loaded, and through `act`, it scores only {total:.2f}."
    )


def check_mutations(algorithm: str, **options: object) -> None:
    """After each kind of mutation, every network still learns, and the agent saves and loads."""
    rng, keywords = np.random.default_rng(0), _train_keywords(algorithm, options, population=1)
    with _trained(algorithm, keywords) as population, tempfile.TemporaryDirectory() as folder:
        (agent,), path = population.members, Path(folder, "agent")
        for name, mutate in _mutations().items():
            for _ in range(8):
                mutate(agent, rng, MutationSettings(new_layer=0.4))
            before = _weights(agent)
            population.train(_FEW_STEPS)
            _require(agent.is_finite(), f"After {name}, it diverges.")
            for network, weights in _weights(agent).items():
                moved = not torch.equal(weights, before[network])
                _require(moved, f"After {name}, its {network} does not learn.")
            agent.save_checkpoint(path)
            loaded = api.load(path, **_networks(keywords))
            _require_equal(
                agent.state_dict(), loaded.state_dict(), f"After {name}, the loaded state"
            )


def check_clones(algorithm: str, **options: object) -> None:
    """A clone has its parent's state, and training or mutating it leaves the parent alone."""
    with _trained(algorithm, _train_keywords(algorithm, options, population=1)) as population:
        (parent,), rng = population.members, np.random.default_rng(0)
        before, clone = parent.state_dict(), parent.clone()
        _require_equal(before, clone.state_dict(), "The clone's state")
        for mutate in _mutations().values():
            mutate(clone, rng, MutationSettings())
        population.members = [clone]
        population.train(_FEW_STEPS)
        _require(clone.updates > parent.updates, "The clone takes no update.")
        _require_equal(
            before, parent.state_dict(), "After its clone has trained, the parent's state"
        )


def check_resumes(algorithm: str, **options: object) -> None:
    """An evolving run that is stopped and resumed ends, bit for bit, as one that is not."""
    settings = {"training.score_episodes": 2, "tournament_selection.turnover": 0.5}
    keywords = _train_keywords(algorithm, options, settings, population=2, engine="plain")
    generation = keywords["population"] * keywords["settings"]["training.evo_steps"]
    with tempfile.TemporaryDirectory() as straight, tempfile.TemporaryDirectory() as stopped:
        api.train(algorithm, **keywords, steps=3 * generation, out=straight, progress=False)
        api.train(algorithm, **keywords, steps=generation, out=stopped, progress=False)
        again = _networks(keywords) | {k: keywords[k] for k in ("task", "dataset") if k in keywords}
        api.resume(stopped, steps=3 * generation, progress=False, **again)
        a, b = (RunFolder(folder).read_checkpoint() or {} for folder in (straight, stopped))
        _require_equal(a | {"seconds": 0}, b | {"seconds": 0}, "The resumed run's state")


def check_engines(
    algorithm: str, paths: tuple[str, ...] = ("stacked", "compiled"), **options: object
) -> None:
    """On members that differ, each path takes the plain path's updates and actions."""
    with _trained(algorithm, _train_keywords(algorithm, options, population=3)) as population:
        if not isinstance(population, EnginePopulation):
            raise AssertionError("Its population does not run on the engine.")
        population.engine = recorder = _RecordingEngine(population.engine.path)
        population.train(3 * _FEW_STEPS)
        members, results = population.members, {}
        for path in ("plain", *paths):
            population.engine = engine = Engine(path)
            clones = [member.clone() for member in members]
            engine.begin([clone.learner for clone in clones])
            for batches, counts in recorder.blocks[-4:]:
                engine.update(batches, counts)
            engine.end()
            results[path] = (
                list(map(_weights, clones)),
                population.evaluate(members, 4, "score", []),
            )
            stacked = path == "plain" or engine.outlines
            _require(stacked and engine.path == path, f"It cannot run on the {path} path.")
    plain_weights, plain_scores = results.pop("plain")
    for path, (weights, scores) in results.items():
        _require(np.allclose(plain_scores, scores, atol=1e-3), f"It acts differently when {path}.")
        for member, expected, found in zip(members, plain_weights, weights, strict=True):
            for name, start in _weights(member).items():
                error, change = ((expected[name] - x).norm() for x in (found[name], start))
                close = error <= 0.01 * change + 1e-6
                _require(close, f"Its {name} learns differently when {path}.")


class _RecordingEngine(Engine):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.blocks: list[tuple[Tensors, Sequence[int]]] = []

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        self.blocks.append((batches, counts))
        super().update(batches, counts)


CHECKS = (check_learns, check_mutations, check_clones, check_resumes, check_engines)


def check_algorithm(algorithm: str, **options: Any) -> None:
    """Every check, in turn."""
    for check in CHECKS:
        check(algorithm, **options)


def _train_keywords(
    algorithm: str,
    given: Mapping[str, Any],
    settings: Mapping[str, object] | None = None,
    **defaults: object,
) -> dict[str, Any]:
    """Keywords for `train`. The actions are of the first kind that the algorithm takes."""
    if not isinstance(algorithm, str):
        raise UsageError(f"Expected the name of an installed algorithm, not {algorithm!r}.")
    options = {"seed": 0, "device": "cpu", "engine": "plain", **defaults, **given}
    kind = registry().load("algorithm", algorithm)
    observations = options.pop("observation_space", _OBSERVATIONS)
    if (actions := options.pop("action_space", None)) is None:
        try:
            kind(observations, actions := _ACTIONS[0], seed=0)
        except UsageError:
            actions = _ACTIONS[1]
    if issubclass(kind, OffPolicyAlgorithm):
        if kind.needs_dataset or (kind.meant_for_datasets and isinstance(actions, spaces.Box)):
            options["dataset"] = Probe(observations, actions).log()
        elif "target" not in options:  # few updates will do
            options["hyperparameters"] = {"learn_step": 8, **options.get("hyperparameters", {})}
    population = pkgutil.resolve_name(registry().find("algorithm", algorithm).population)
    usual = _ENV_SETTINGS if issubclass(population, EpisodicPopulation) else {}
    settings = {
        **usual,
        "training.evo_steps": _FEW_STEPS,
        **(settings or {}),
        **given.get("settings", {}),
    }
    task = functools.partial(Probe, observations, actions)
    if hasattr(kind, "probe_task"):
        task = functools.partial(kind.probe_task, task)
    return options | {"task": task, "settings": settings}


@contextlib.contextmanager
def _trained(algorithm: str, options: Mapping[str, Any]) -> Iterator[Trainable]:
    """A population after one brief generation."""
    loop, _ = build(Config.parse(algorithm, Keywords.of(options)))
    with contextlib.closing(loop.population) as population, loop.running():
        population.train(_FEW_STEPS * len(population.members))
        yield population


def _mutations() -> dict[str, Mutation]:
    return {e.name: registry().load("mutation", e.name) for _, e in registry().entries("mutation")}


def _networks(options: Mapping[str, Any]) -> dict[str, Any]:
    """The objects that loading an agent needs again."""
    given = {**options, **(options.get("network") or {})}
    keywords = "actor_network", "critic_network", "encoder_cls"
    return {key: given[key] for key in keywords if not isinstance(given.get(key, ""), str)}


def _weights(agent: Algorithm) -> dict[str, torch.Tensor]:
    flat = torch.nn.utils.parameters_to_vector
    return {name: flat(net.parameters()).detach() for name, net in agent.networks().items()}


def _require_equal(a: object, b: object, where: str) -> None:
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        for key in a:
            _require_equal(a[key], b[key], f"{where}[{key!r}]")
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            _require_equal(*pair, f"{where}[{index}]")
    elif isinstance(a, torch.Tensor | np.ndarray):
        _require(np.array_equal(a, np.asarray(b), equal_nan=True), f"{where} differs.")
    else:
        _require(a == b, f"{where} differs.")


def _require(holds: object, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)
