"""Loads a checkpoint into a loop, and heeds whatever has changed since it was written."""

import logging
import math
import statistics
from collections.abc import Sequence

from agilerl._ranks import Ranks
from agilerl._storage import interpreting
from agilerl.envs._faults import naming_the_environment
from agilerl.protocols import Population, State, average
from agilerl.runs._folder import RunFolder
from agilerl.runs._manifest import Manifest
from agilerl.training._champion import FIRST_LOOK, Champion
from agilerl.training._edits import Edits
from agilerl.training._loop import Loop
from agilerl.training._scale._around import Around
from agilerl.training._scale._on_ray import without_workers

_log = logging.getLogger("agilerl")
_MORE_EPISODES = 30
_PAIRED, _UNPAIRED = 5, 4
"""Standard errors by which the champion's score must move to show that the task is another."""


def go_on_from(
    state: State, loop: Loop, manifest: Manifest, folder: RunFolder, ranks: Ranks
) -> None:
    with interpreting(str(folder.checkpoints.current)), naming_the_environment():
        edits = Edits(folder, manifest, state["generation"], loop.population.members[0])
        if not manifest.training.on_workers or folder.checkpoints.lost_pieces:
            state["population"] = without_workers(state["population"])
        with loop.seeded(*b"resume"):
            loop.load_state_dict(state)
    edits.apply(loop.population.members)
    population = loop.population.inner if isinstance(loop.population, Around) else loop.population
    if not (champion := loop.champion) or getattr(population, "drifting_scores", False):
        return
    before = population.evaluation_steps
    with naming_the_environment(), loop.seeded(*b"resume"):
        if getattr(population, "fixed_episodes", False):
            _rank_again(champion, population, loop.plan.episodes)
        else:
            scores, changed = ranks.on_main(lambda: _replayed(champion, population))
            if changed:
                _say_changed(champion.mean, average(scores))
                getattr(loop.population, "forget_experience", lambda: None)()
                folder.checkpoints.forget_pieces()
            if changed or (scores and edits.to_the_task):
                loop.champion = Champion(champion.agent, scores, champion.generation)
    population.evaluation_steps = before  # an undisturbed run would not have taken them


def _replayed(champion: Champion, population: Population) -> tuple[list[float], bool]:
    """Its scores now, unless they are what they were, and whether the task has clearly changed."""
    old, key = champion.scores, [champion.generation, FIRST_LOOK]
    (new,) = population.evaluate([champion.agent], FIRST_LOOK, "confirm", key)
    gaps = [now - then for now, then in zip(new, old, strict=False)]
    rounding = 1e-3 * max(map(abs, old))
    if max(map(abs, gaps)) <= rounding:
        return [], False
    new += population.evaluate([champion.agent], _MORE_EPISODES, "confirm", [*key, 0, 1])[0]
    if not all(map(math.isfinite, new)):
        return [], False
    paired = abs(average(gaps)) > max(_PAIRED * _error(gaps), rounding)
    # Equal old scores do not show that there are no rare others, so the wider spread counts.
    spread = max(statistics.stdev(old), statistics.stdev(new))
    error = spread * (1 / len(old) + 1 / len(new)) ** 0.5
    return new, paired or abs(average(new) - average(old)) > max(_UNPAIRED * error, rounding)


def _rank_again(champion: Champion, population: Population, episodes: int | None) -> None:
    if episodes:
        (scores,) = population.evaluate([champion.agent], episodes, "select", [champion.generation])
        old, new = champion.agent.fitness[-1], average(scores)
        if abs(new - old) > max(_error(scores), 1e-2 * abs(old), 1e-6):
            _say_changed(old, new)
            champion.agent.fitness[-1], champion.scores, champion.refuted = new, [], None


def _say_changed(old: float, new: float) -> None:
    _log.warning(
        "The task has changed: the champion scored %.4g, and now scores %.4g. It competes on that "
        "score, and stored transitions are dropped.",
        old,
        new,
    )


def _error(scores: Sequence[float]) -> float:
    return statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0.0
