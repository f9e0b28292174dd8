"""What a user has changed in a run's config.yaml. Each change takes effect, or is refused."""

import logging
from collections.abc import Mapping, Sequence

from agilerl.algorithms.hyperparameter import declared
from agilerl.errors import UsageError
from agilerl.protocols import Algorithm
from agilerl.redaction import without_secrets
from agilerl.runs.folder import RunFolder
from agilerl.runs.journal import jsonable
from agilerl.runs.manifest import Manifest
from agilerl.training.search import within

_log = logging.getLogger("agilerl")
_KEPT = ("algorithm.name", "training.seed", "training.engine", "network.", "algorithm.rescale")
"""These went into the members as the run began, and a checkpoint takes their place."""
_OF_THE_TASK = ("environment.", "training.eval_steps")
_RANGES = "mutation.rl_hp_selection."


class Edits:
    """The journal has the settings that were in force. `fresh` is a member built from the new."""

    def __init__(
        self, folder: RunFolder, manifest: Manifest, generation: int, fresh: Algorithm
    ) -> None:
        self._config, self._values, self._ranges = (
            folder.config,
            manifest.algorithm,
            fresh.search_space(),
        )
        in_force, latest = folder.journal.settings(generation), folder.journal.settings()
        self._changed = _differences(in_force, manifest.data()) if in_force else {}
        self.to_the_task = any(key.startswith(_OF_THE_TASK) for key in self._changed)
        # What `resume` itself was given is not in the file yet.
        edited = _differences(latest, folder.read_manifest().data()) if latest else {}
        fixed = [f"algorithm.{k}" for k, own in declared(type(fresh)).items() if own.fixed]
        for key, (old, new) in edited.items():
            moved = key in _PLACES
            if key in self._changed and not moved and (key.startswith(_KEPT) or key in fixed):
                raise UsageError(
                    f"{folder.config}: {key} has been changed from {old} to {new}, but the "
                    "members are already built. Put it back, or start a new run from this file."
                )

        if others := [key for key in edited if not key.startswith("algorithm.")]:
            _log.warning("%s has been edited: %s.", folder.config, ", ".join(others[:20]))

    def apply(self, members: Sequence[Algorithm]) -> None:
        for key, (old, _) in self._changed.items():
            section, _, name = key.partition(".")
            if section == "algorithm" and old is not _ABSENT and name in self._values:
                for member in members:
                    setattr(member, name, self._values[name])
                _log.warning(
                    "%s: every member's %s is now %s.", self._config, name, self._values[name]
                )
        if any(key.startswith(_RANGES) for key in self._changed):
            for member in members:
                member.hp_config = self._ranges  # type: ignore[attr-defined]
                self._bring_within(member)

    def _bring_within(self, member: Algorithm) -> None:
        """One that is no longer searched has the file's value, and others lie in their range."""
        for key in (key for key in self._changed if key.startswith(_RANGES)):
            name = key.removeprefix(_RANGES).partition(".")[0]
            if name not in self._ranges:
                setattr(member, name, self._values[name])
            elif not within(self._ranges[name], getattr(member, name)):
                setattr(member, name, self._ranges[name].at(member.rng.random()))


_ABSENT = "nothing"
_PLACES = ("network.model", "network.tokenizer")
"""Files that may have moved."""


def _differences(
    old: Mapping[str, object], new: Mapping[str, object]
) -> dict[str, tuple[object, object]]:
    before, after = (_dotted(without_secrets(jsonable(each))) for each in (old, new))
    pairs = {key: (before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _dotted(value: object, path: str = "") -> dict[str, object]:
    if not isinstance(value, Mapping):
        return {path: value}
    parts = (_dotted(own, f"{path}.{key}".lstrip(".")) for key, own in value.items())
    return {key: own for part in parts for key, own in part.items()}
