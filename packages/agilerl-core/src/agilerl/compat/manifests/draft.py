"""A manifest on its way from AgileRL's keys to ours."""

import copy
from collections.abc import Collection, Mapping

from agilerl.errors import UsageError, integer
from agilerl.runs.manifest import plain_key


class Draft:
    """Entries are named by dotted paths. An empty one is as if it were left out.

    A trial only finds out whether there are keys that we do not have.
    """

    def __init__(self, content: Mapping[str, object], is_trial: bool = False) -> None:
        self.content = _plain(content, "")
        self.is_trial, self.has_their_keys = is_trial, False
        self.hyperparameters: Mapping[str, str] = {}
        """The algorithm's, by each spelling. These keys are never taken."""
        self.needless: dict[str, list[str]] = {}
        """By reason, the keys that were dropped."""

    def _level(self, path: str, create: bool = False) -> tuple[dict[str, object], str]:
        *sections, key = path.split(".")
        level = self.content
        for name in sections:
            inner = level.get(name)
            if inner is None and not create:
                return {}, key
            level[name] = level = _plain(inner or {}, name)
        return level, key

    def get(self, path: str) -> object:
        level, key = self._level(path)
        return level.get(key)

    def count(self, path: str, default: int) -> int:
        return default if (value := self.get(path)) is None else integer(path, value)

    def mapping(self, path: str) -> dict[str, object]:
        """A copy of the mapping there, which may be empty."""
        return _plain(self.get(path) or {}, path)

    def remove(self, path: str) -> object:
        """For a key that we have too, but with another meaning."""
        level, key = self._level(path)
        return level.pop(key, None)

    def take(self, *paths: str) -> object:
        """Remove a key that only they have, under any of its names."""
        theirs = (p for p in paths if p.removeprefix("algorithm.") not in self.hyperparameters)
        found = {path: value for path in theirs if (value := self.remove(path)) is not None}
        self.has_their_keys |= bool(found)
        if len(found) > 1:
            raise UsageError(f"{' and '.join(found)} are one setting. Give one of them.")
        return next(iter(found.values()), None)

    def set(self, path: str, value: object) -> None:
        level, key = self._level(path, create=True)
        level[key] = copy.deepcopy(value) if isinstance(value, dict | list) else value

    def default(self, path: str, value: object) -> None:
        if value is not None and self.get(path) is None:
            self.set(path, value)

    def move(self, theirs: str, ours: str) -> None:
        self.default(ours, self.take(theirs))

    def drop(self, reason: str, *paths: str, shared: bool = False) -> None:
        """For keys whose purpose is served without them. `shared` ones are also ours."""
        for path in paths:
            if (self.remove if shared else self.take)(path) is not None:
                self.needless.setdefault(reason, []).append(path)

    def only(self, path: str, values: Collection[object], advice: str) -> None:
        """For a key of which these values say what we always do."""
        if (value := self.take(path)) is not None and value not in values:
            raise UsageError(f"{path}: {value!r} is not supported. {advice}")

    def refuse(self, advice: str, *paths: str) -> None:
        """For keys that may only be switched off."""
        for path in paths:
            self.only(path, (False, "", [], {}), advice)


def _plain(given: object, where: str) -> dict[str, object]:
    if not isinstance(given, Mapping):
        raise UsageError(f"{where}: Expected a mapping of settings, not {given!r}.")
    level = {plain_key(key): value for key, value in given.items()}
    if len(level) < len(given):
        raise UsageError(f"{where or 'The manifest'} has a key twice.")
    return level
