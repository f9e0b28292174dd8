"""Whether an algorithm learns the `Probe`, and if it does not, the likely reason."""

import statistics
import tempfile
from collections.abc import Sequence

import torch

from agilerl.envs.spaces import flatten
from agilerl.errors import UsageError
from agilerl.protocols import Algorithm
from agilerl.runs.folder import RunFolder
from agilerl.runs.journal import GenerationRow
from agilerl.testing.harness import (
    TrainKeywords,
    network_objects,
    require,
    train_keywords,
    untrained,
    weights_of,
)
from agilerl.training import api

_PASSING_SCORE, _LUCKY_SCORE, _CHANCE = 0.85, 0.7, 0.3
"""A policy that ignores the cue can expect 0.5, and random choices among three get a third."""
_SEEDS = 8
_DETACHED = "Look for a `detach` or a `no_grad` around the wrong term."
_SIGN = "as when a loss or a reward has the wrong sign"


def check_learns(algorithm: str, **options: object) -> None:
    """One agent nearly solves the probe task with legal actions, and so does its saved copy."""
    settings = {"training.score_episodes": 30}
    keywords = train_keywords(
        algorithm, options, settings, population=1, steps=6_000, target=_PASSING_SCORE + 0.03
    )
    keywords["seed"], last = _unlucky_start(algorithm, keywords)
    before = weights_of(last)
    with tempfile.TemporaryDirectory() as folder:
        try:
            run = api.train(algorithm, **keywords, out=folder, progress=False)
        except (RuntimeError, UsageError) as error:
            require("not require grad" not in str(error), f"A loss has no gradient. {_DETACHED}")
            require("diverged" not in str(error), f"It diverges on the probe, {_SIGN}.")
            raise
        last.load_state_dict((RunFolder(folder).read_checkpoint() or {})["members"][0])
        agent, env = api.load(folder, **network_objects(keywords)), keywords["task"]()
    scored = f"It scores {run.score:.2f} on the probe, whose best is 1"
    require(run.updates, f"{scored}, and has taken no update in {run.steps:,} steps.")
    for name, weights in weights_of(last).items():
        moved = not torch.equal(weights, before[name])
        require(moved, f"{scored}, and no gradient reaches its {name}. {_DETACHED}")
    require(run.score >= _PASSING_SCORE, f"{scored}. {_likely_cause(run.journal)}")

    total = 0.0
    for seed in range(10):
        observation, done = env.reset(seed=seed)[0], False
        getattr(agent, "reset_memory", lambda: None)()
        while not done:
            observation, reward, ends, *_ = env.step(agent.act(observation))
            total += statistics.fmean(flatten(reward).values()) / 10  # over any players
            done = all(flatten(ends).values())
    require(
        total >= _PASSING_SCORE - 0.1, f"Loaded, and through `act`, it scores only {total:.2f}."
    )


def _unlucky_start(algorithm: str, keywords: TrainKeywords) -> tuple[int, Algorithm]:
    """The first seed whose agent does not solve the probe by chance, and that agent."""
    for seed in range(keywords["seed"], keywords["seed"] + _SEEDS):
        with untrained(algorithm, keywords | {"seed": seed}) as population:
            (scores,) = population.evaluate(population.members[:1], 12, "score", [])
        if statistics.fmean(scores) < _LUCKY_SCORE:
            break
    return seed, population.members[0]


def _likely_cause(journal: Sequence[GenerationRow]) -> str:
    members = [row["members"][0] for row in journal]
    early, late = members[: len(members) // 2 or 1], members[len(members) // 2 :]
    for name in (name for name in late[-1]["metrics"] if "loss" in name):
        first, final = (
            statistics.fmean(m["metrics"].get(name) or 0 for m in half) for half in (early, late)
        )
        if final < min(2 * first, -1):
            return f"Its {name} falls without bound, to {final:.3g}, {_SIGN}."
    if statistics.fmean(member["fitness"] or 0 for member in late) < _CHANCE:
        return f"It ends worse than chance, {_SIGN}."
    return "Check the loss's sign, its targets and the actions that it picks, and the exploration."
