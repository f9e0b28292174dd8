"""Loads a checkpoint into a loop, and adapts to an edited config.yaml or a changed task."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agilerl.algorithms.hyperparameter import declared, spellings
from agilerl.envs.checks import naming_the_environment
from agilerl.errors import UsageError
from agilerl.protocols import Algorithm, State, Trainable, average
from agilerl.redaction import without_secrets
from agilerl.runs.folder import RunFolder
from agilerl.runs.journal import jsonable
from agilerl.storage import interpreting
from agilerl.training.champion import FIRST_STAGE, Champion, standard_error
from agilerl.training.config import Config
from agilerl.training.loop import Loop
from agilerl.training.parallel import PopulationWrapper
from agilerl.training.ranking import gaps_between
from agilerl.training.ray.population import without_workers

_log = logging.getLogger("agilerl")

_BUILT_IN = ("algorithm.name", "training.seed", "training.engine", "network.", "algorithm.rescale")
"""Settings that went into the members as the run began. A checkpoint would override an edit."""
_MOVABLE = ("network.model", "network.tokenizer")
"""Among those, the paths of files that may have moved."""
_ALWAYS_RECORDED = ("algorithm.name", "training.seed", "training.engine")
_TASK = ("environment.", "training.eval_steps", "training.fitness")
_JUDGING = ("environment.eval_task", "training.fitness")
_HANDLING = tuple(
    f"environment.{key}" for key in ("timeout", "max_fault_rate", "seeded", "instances")
)
_RANGES = "mutation.rl_hp_selection."
_ABSENT = "nothing"

_MORE_EPISODES = 30
_PAIRED_ERRORS, _UNPAIRED_ERRORS = 5, 4
"""Standard errors by which the champion's score must move to show that the task has changed."""


def restore(state: State, loop: Loop, config: Config, folder: RunFolder) -> None:
    with interpreting(str(folder.checkpoints.current)), naming_the_environment():
        edits = _Edits(folder, config, state["generation"])
        if not config.manifest.training.on_workers or folder.checkpoints.lost_pieces:
            state["population"] = without_workers(state["population"])
        with loop.seeded(*b"resume"):
            loop.load_state_dict(state)
    edits.apply(loop.population.members)
    environment = config.manifest.environment
    repeats = not environment.instances and environment.seeded is not False
    if loop.champion and (repeats or edits.affect_task) and not loop.capabilities.drifting_scores:
        before = loop.population.evaluation_steps
        with naming_the_environment(), loop.seeded(*b"resume"):
            _check_task(loop, loop.champion, config, folder, edits)
        loop.population.evaluation_steps = before  # an undisturbed run would not have taken them


class _Edits:
    """How the settings differ from those that the journal has. Each takes effect or is refused."""

    def __init__(self, folder: RunFolder, config: Config, generation: int) -> None:
        self._path, self._config = folder.config, config
        in_force, latest = folder.journal.settings(generation), folder.journal.settings()
        self._changed = _differences(in_force, config.manifest.data()) if in_force else {}
        keys = [key for key in self._changed if not key.startswith(_HANDLING)]
        self.affect_task = any(key.startswith(_TASK) for key in keys)
        self.affect_training = any(
            key.startswith(_TASK) and not key.startswith(_JUDGING) for key in keys
        )
        # What `resume` itself was given is not in the file yet.
        edited = _differences(latest, _as_written(folder, config)) if latest else {}
        specs = declared(config.algorithm).items()
        fixed = {f"algorithm.{name}": spec.default for name, spec in specs if spec.fixed}
        for key, (old, new) in edited.items():
            if old is _ABSENT and (key in _ALWAYS_RECORDED or new == fixed.get(key, _ABSENT)):
                continue  # the journal is damaged, or a default has been spelt out
            built_in = key.startswith(_BUILT_IN) or key in fixed
            if key in self._changed and built_in and key not in _MOVABLE:
                raise UsageError(
                    f"{folder.config}: {key} has been changed from {old} to {new}, but the "
                    "members are already built. Put it back, or start a new run from this file."
                )
        if others := [key for key in edited if not key.startswith("algorithm.")]:
            _log.warning("%s has been edited: %s.", folder.config, ", ".join(others[:20]))

    def apply(self, members: Sequence[Algorithm]) -> None:
        values, specs = self._config.manifest.algorithm, declared(self._config.algorithm)
        for key, (old, _) in self._changed.items():
            section, _, name = key.partition(".")
            if section != "algorithm" or name not in values.keys() & specs:
                continue
            # The journal lacks one that was unset, or that did not exist when the run began.
            is_unchanged = values[name] == specs[name].default or name in self._config.ranges
            if old is not _ABSENT or not is_unchanged:
                for member in members:
                    setattr(member, name, values[name])
                _log.warning("%s: every member's %s is now %s.", self._path, name, values[name])
        keys = [key.removeprefix(_RANGES) for key in self._changed if key.startswith(_RANGES)]
        for member in members if keys else ():
            self._set_ranges(member, [key.partition(".")[0] for key in keys])

    def _set_ranges(self, member: Algorithm, changed: Sequence[str]) -> None:
        """A value outside its new range is drawn anew. One no longer searched is the file's."""
        ranges = self._config.ranges
        member.hp_config = dict(ranges)  # type: ignore[attr-defined]
        for name in changed:
            if name not in ranges:
                setattr(member, name, self._config.manifest.algorithm[name])
            elif getattr(member, name) not in ranges[name]:
                setattr(member, name, ranges[name].at(member.rng.random()))


def _as_written(folder: RunFolder, config: Config) -> dict[str, object]:
    """The file's settings. Reading puts keys in lower case, which a hyperparameter may not be."""
    data, names = folder.read_manifest().data(), spellings(config.algorithm)
    for section, key in ((data, "algorithm"), (data["mutation"], "rl_hp_selection")):
        if key in section:
            section[key] = {names.get(name, name): value for name, value in section[key].items()}
    return data


def _differences(
    old: Mapping[str, object], new: Mapping[str, object]
) -> dict[str, tuple[object, object]]:
    before, after = (_dotted(without_secrets(jsonable(settings))) for settings in (old, new))
    pairs = {key: (before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _dotted(value: object, path: str = "") -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {path: value}
    parts = (_dotted(child, f"{path}.{key}".lstrip(".")) for key, child in value.items())
    return {key: leaf for part in parts for key, leaf in part.items()}


def _check_task(
    loop: Loop, champion: Champion, config: Config, folder: RunFolder, edits: _Edits
) -> None:
    """Play the champion's episodes again. If the task has changed, its old score must not stand."""
    outer = loop.population
    population = outer.inner if isinstance(outer, PopulationWrapper) else outer
    if loop.capabilities.fixed_episodes:
        _rank_again(champion, population, loop.plan.episodes)
        return
    scores, repeatable, moved = config.ranks.on_main(lambda: _rescore(champion, population))
    # A score by a fitness or on another task says nothing of the steps in the replay.
    edited, is_judged_apart = edits.affect_task, bool(config.optional_settings() & set(_JUDGING))
    if moved and (edits.affect_training if is_judged_apart else repeatable or edited):
        _warn_of_change(champion.mean, average(scores), ", and any replay is emptied")
        if forget := loop.capabilities.forget_experience:
            forget()
        folder.checkpoints.forget_pieces()
    elif moved:
        _warn_of_change(champion.mean, average(scores))
    # A wrapper divided the old episodes among processes, so these are other episodes anyway.
    replayed = repeatable and population is outer and not champion.provisional
    if scores and (moved or edited or replayed):
        loop.champion = Champion(
            champion.agent, scores, champion.generation, provisional=champion.provisional
        )


class _Rescored(NamedTuple):
    scores: list[float]
    """Empty if they are what they were, or unusable."""
    repeatable: bool
    """Whether the task repeats itself from a seed."""
    moved: bool
    """Whether the score has moved by more than chance."""


def _rescore(champion: Champion, population: Trainable) -> _Rescored:
    def play(episodes: int, *more: int) -> list[float]:
        key = [champion.generation, FIRST_STAGE, *more]
        if champion.provisional and not more:
            return population.evaluate([champion.agent], episodes, "select", key[:1])[0]
        return population.evaluate([champion.agent], episodes, "confirm", key)[0]

    old, new = champion.scores, play(FIRST_STAGE)
    gaps = gaps_between(new, old)
    rounding = 1e-3 * max(map(abs, old))
    if max(map(abs, gaps)) <= rounding:
        return _Rescored([], True, False)
    repeatable = play(FIRST_STAGE) == new
    new += play(_MORE_EPISODES, 0, 1)
    if not all(map(math.isfinite, new)):
        return _Rescored([], repeatable, False)
    paired = abs(average(gaps)) > max(_PAIRED_ERRORS * standard_error(gaps), rounding)
    error = math.hypot(standard_error(old), standard_error(new))
    if champion.provisional:  # its few scores do not show their own spread
        paired, error = False, max(error, standard_error(new) * (1 + len(new) / len(old)) ** 0.5)
    unpaired = abs(average(new) - average(old)) > max(_UNPAIRED_ERRORS * error, rounding)
    return _Rescored(new, repeatable, paired or unpaired)


def _rank_again(champion: Champion, population: Trainable, episodes: int | None) -> None:
    if episodes:
        (scores,) = population.evaluate([champion.agent], episodes, "select", [champion.generation])
        old, new = champion.agent.fitness[-1], average(scores)
        if abs(new - old) > max(standard_error(scores), 1e-2 * abs(old), 1e-6):
            _warn_of_change(old, new)
            champion.agent.fitness[-1], champion.scores, champion.refuted = new, [], None


def _warn_of_change(old: float, new: float, more: str = "") -> None:
    _log.warning(
        "The task seems to have changed: the champion scored %.4g, and now scores %.4g. It "
        "competes on that score%s.",
        *(old, new, more),
    )
