"""Loads a checkpoint into a loop, and heeds whatever has changed since it was written."""

import logging
import math
import statistics
from collections.abc import Sequence

from agilerl.distributed import Ranks
from agilerl.envs.checks import naming_the_environment
from agilerl.protocols import Population, State, average
from agilerl.runs.folder import RunFolder
from agilerl.runs.manifest import Manifest
from agilerl.storage import interpreting
from agilerl.training.champion import FIRST_LOOK, Champion
from agilerl.training.edits import Edits
from agilerl.training.loop import Loop
from agilerl.training.population_wrapper import PopulationWrapper
from agilerl.training.ray.population import without_workers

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
    population = (
        loop.population.inner if isinstance(loop.population, PopulationWrapper) else loop.population
    )
    if not (champion := loop.champion) or getattr(population, "drifting_scores", False):
        return
    before = population.evaluation_steps
    with naming_the_environment(), loop.seeded(*b"resume"):
        if getattr(population, "fixed_episodes", False):
            _rank_again(champion, population, loop.plan.episodes)
        else:
            alone = population is loop.population  # or its episodes were shared out otherwise
            scores, repeats, moved = ranks.on_main(lambda: _replayed(champion, population))
            if moved and (repeats or edits.to_the_task):
                _say_changed(champion.mean, average(scores), ", and any replay is emptied")
                getattr(loop.population, "forget_experience", lambda: None)()
                folder.checkpoints.forget_pieces()
            elif moved:
                _say_changed(champion.mean, average(scores))
            if scores and (moved or edits.to_the_task or (repeats and alone)):
                loop.champion = Champion(champion.agent, scores, champion.generation)
    population.evaluation_steps = before  # an undisturbed run would not have taken them


def _replayed(champion: Champion, population: Population) -> tuple[list[float], bool, bool]:
    """Its scores now, unless they are what they were. Also whether the task repeats itself from a
    seed, and whether the score has moved by more than chance.
    """

    def play(episodes: int, *more: int) -> list[float]:
        key = [champion.generation, FIRST_LOOK, *more]
        return population.evaluate([champion.agent], episodes, "confirm", key)[0]

    old, new = champion.scores, play(FIRST_LOOK)
    gaps = [now - then for now, then in zip(new, old, strict=False)]
    rounding = 1e-3 * max(map(abs, old))
    if max(map(abs, gaps)) <= rounding:
        return [], True, False
    repeats = play(FIRST_LOOK) == new
    new += play(_MORE_EPISODES, 0, 1)
    if not all(map(math.isfinite, new)):
        return [], repeats, False
    paired = abs(average(gaps)) > max(_PAIRED * _error(gaps), rounding)
    error = math.hypot(_error(old), _error(new))
    apart = abs(average(new) - average(old)) > max(_UNPAIRED * error, rounding)
    return new, repeats, paired or apart


def _rank_again(champion: Champion, population: Population, episodes: int | None) -> None:
    if episodes:
        (scores,) = population.evaluate([champion.agent], episodes, "select", [champion.generation])
        old, new = champion.agent.fitness[-1], average(scores)
        if abs(new - old) > max(_error(scores), 1e-2 * abs(old), 1e-6):
            _say_changed(old, new)
            champion.agent.fitness[-1], champion.scores, champion.refuted = new, [], None


def _say_changed(old: float, new: float, more: str = "") -> None:
    _log.warning(
        "The task seems to have changed: the champion scored %.4g, and now scores %.4g. It "
        "competes on that score%s.",
        *(old, new, more),
    )


def _error(scores: Sequence[float]) -> float:
    return statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0.0
