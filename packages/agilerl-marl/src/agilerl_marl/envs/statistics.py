"""Wrappers with running statistics, which differ between environments and are not saved."""

import logging
import re
from collections.abc import Iterator, Mapping

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_marl.envs.forms import layers

_log = logging.getLogger("agilerl")
_CENTRE, _SPREAD = re.compile(r"mean|(^|_)mu$"), re.compile(r"(^|_)(var|std|m2|sigma)", re.I)
_STEPS, _DEPTH = 8, 4


class StatisticsWatch:
    """Sees whether a mean or variance that a wrapper holds moves in the first steps.

    If `strict` that is refused, and otherwise pointed out.
    """

    def __init__(self, env: object, strict: bool) -> None:
        self._all = list(layers(env))
        self._strict, self._seen = strict, dict[int, bytes]()
        self.steps_left = _STEPS if len(self._all) > 1 else 0

    def look(self) -> None:
        self.steps_left -= 1
        for place, wrapper in enumerate(self._all[:-1]):
            now = b"".join(self._figures(wrapper, _DEPTH))
            if now and self._seen.setdefault(place, now) != now:
                fault = (
                    f"The wrapper {type(wrapper).__name__} keeps running statistics, so scores "
                    "cannot be compared and a saved agent would play otherwise. Leave it out: "
                    "agents rescale observations and rewards themselves."
                )
                if self._strict:
                    raise UsageError(fault)
                self.steps_left = 0
                _log.warning(fault)

    def _figures(self, holder: object, depth: int) -> Iterator[bytes]:
        own = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
        parts = dict(enumerate(holder)) if isinstance(holder, list | tuple) else own
        centres, spreads = ([k for k in own if kind.search(str(k))] for kind in (_CENTRE, _SPREAD))
        for key in centres + spreads if centres and spreads else ():
            values = own[key].values() if isinstance(own[key], Mapping) else [own[key]]
            numbers = (v for v in values if isinstance(v, float | np.ndarray | np.floating))
            yield from (np.asarray(value).tobytes() for value in numbers)
        for part in list(parts.values())[:64] if depth else ():
            if not callable(part) and not any(part is layer for layer in self._all):
                yield from self._figures(part, depth - 1)
