"""Chooses the path, and runs one generation's updates on it."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from agilerl._cores import cores
from agilerl._errors import UsageError, unknown
from agilerl.engine._acting import AllAtOnce, Array, Forward, member_by_member
from agilerl.engine._bucket import Bucket
from agilerl.engine._learner import WEIGHT_NOISE, Learner
from agilerl.engine._native.library import CompileError
from agilerl.engine._rounds import NativeRounds, ReplayedRounds, Rounds, TracedRounds
from agilerl.engine._stack import Stack, Tensors, scales_of

_log = logging.getLogger("agilerl")

PATHS = ("auto", "plain", "stacked", "compiled")
_WORTH_COMPILING = 3_000
"""Updates of up to two networks whose plain cost is that of tracing and compiling."""
_LONGEST_SPAN = 32
"""Compiling sequences this long takes about a minute, and the time grows faster than they do."""
_WASTE = 2.0
"""How many times the work of the tightest bucket is worth doing, to spare a compilation."""
_ROUND = 128
"""Updates in a round, over all members: enough to hide the cost of handing it to a thread."""


def choose_path(wanted: str, learners: Sequence[Learner], updates: float) -> str:
    """The path for a run of about this many updates. It never depends on the clock or a cache."""
    if wanted not in PATHS:
        raise unknown("engine", wanted, PATHS)
    if learners[0].ranks.count > 1:
        if wanted in ("stacked", "compiled"):
            raise UsageError(f"Several processes update on the plain engine, not on {wanted!r}.")
        return "plain"
    if Bucket.around(learners) is None:
        if wanted in ("stacked", "compiled"):
            raise UsageError(f"These networks cannot be stacked, so engine={wanted!r} cannot run.")
        return "plain"
    if wanted != "auto":
        return wanted
    # Padded to one shape, every member would pay for the deepest and widest convolutions.
    images = learners[0].device.type == "cpu" and _convolves(learners[0])
    updates *= max(1, len(learners[0].moments) / 2)
    slow_to_compile = updates < _WORTH_COMPILING or learners[0].span > _LONGEST_SPAN
    return "plain" if slow_to_compile or images or _heavy(learners) else "compiled"


def choose_threads(learners: Sequence[Learner]) -> int:
    """Torch's own threads. They only cost time unless there is heavy work and too few members."""
    if not _heavy(learners):
        return 1
    return max(1, torch.get_num_threads() // (len(learners) if _apart(learners) else 1))


def _convolves(learner: Learner) -> bool:
    """Told by a kernel's four axes, which holds for a plugin's module too. An LSTM's have three."""
    return any(p.ndim > 3 for network in learner.networks.values() for p in network.parameters())


def _heavy(learners: Sequence[Learner]) -> bool:
    return learners[0].device.type == "cpu" and any(learner.is_heavy() for learner in learners)


def _apart(learners: Sequence[Learner]) -> bool:
    """Whether each may have a thread. A user's module may draw from torch's one generator."""
    parts = (part for net in learners[0].networks.values() for part in net.modules())
    ours = all(type(p).__module__.startswith(("agilerl.", "torch.nn.modules.cont")) for p in parts)
    alone = learners[0].ranks.count == 1  # or the processes' exchanges would get out of order
    return ours and alone and not learners[0].own_networks and len(learners) > 1


class Engine:
    """Between `begin` and `end`, the members' own networks may be out of date."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.outline: dict[str, Any] | None = None
        """The bucket in use. With `path`, it is all the state that a checkpoint needs."""
        self._rounds: dict[str, Rounds] = {}
        self._forwards: dict[str, AllAtOnce] = {}
        self._running: Rounds | None = None
        self._stack: Stack | None = None
        self._threads = ThreadPoolExecutor(cores(), "agilerl-members")

    def begin(self, learners: Sequence[Learner], keep_errors: bool = False) -> None:
        self._learners, self._stack, self.device = learners, None, learners[0].device
        self._losses: list[dict[str, list[Tensor]]] = [{} for _ in learners]
        self._each = self._mapper(learners)
        if bucket := self._bucket(learners):
            self.outline = bucket.outline
            self.batch_size, self.turns = bucket.batch_size, max(8, _ROUND // len(learners))
            self._stack = Stack(learners, bucket, self.turns * keep_errors)
            self.forward: Forward = self._all_at_once(learners, bucket)
        else:
            self.batch_size = max(learner.rows for learner in learners)
            self.turns, self.forward = 1, member_by_member(learners, self._each)

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        """Give member i the first `counts[i]` of `batches`: [turns, members, batch_size, ...].

        This may return before they are done. `forward` then uses the weights from before them.
        """
        if self._stack is None:
            self._errors = torch.zeros(len(counts), max(counts), self.batch_size)
            list(self._each(lambda i: self._update_one(i, batches, counts[i]), range(len(counts))))
            return
        rounds = self._rounds_for(self._stack, batches)
        self.catch_up()
        rounds.start(self._stack, counts, batches)
        self._running = rounds

    def _update_one(self, i: int, batches: Tensors, count: int) -> None:
        learner = self._learners[i]
        for turn in range(count):
            rows = {k: slice(None if k == WEIGHT_NOISE else learner.rows) for k in batches}
            losses, errors = learner.update({k: v[turn, i, rows[k]] for k, v in batches.items()})
            self._errors[i, turn - count, : learner.rows] = errors
            for name, loss in losses.items():
                self._losses[i].setdefault(name, []).append(loss)

    def errors(self) -> Array:
        """[members, turns, batch_size]. A member's last round is at the end of its turns."""
        self._wait()
        return (self._stack.state["errors"] if self._stack else self._errors).cpu().numpy().copy()

    def catch_up(self, statistics: bool = False) -> None:
        """Finish the last round and act on its weights, and on the members' new `statistics`."""
        self._wait()
        if stack := self._stack:
            if statistics:
                stack.read_settings()
            assert isinstance(self.forward, AllAtOnce)
            scales = stack.fixed["hp"]["observation_scales"]
            self.forward.use(stack.state, stack.fixed["constants"], scales)

    def end(self) -> list[dict[str, float]]:
        """Bring the members up to date, and return each one's mean loss by phase."""
        self._wait()
        if self._stack is not None:
            return self._stack.write_back()
        return [{name: float(v.mean()) for name, v in own.items()} for own in self.plain_losses()]

    def plain_losses(self) -> list[Tensors]:
        """Each member's mean losses on the plain path, where players' are kept apart."""
        return [{name: torch.stack(v).mean(0) for name, v in own.items()} for own in self._losses]

    def forward_for(self, learners: Sequence[Learner]) -> Forward:
        """Acting without training, for any learners of this population's kind."""
        if bucket := self._bucket(learners, waste=math.inf):
            return self._all_at_once(learners, bucket)
        return member_by_member(learners, self._mapper(learners))

    def _mapper(self, learners: Sequence[Learner]) -> Callable[..., Iterable[Any]]:
        return self._threads.map if _heavy(learners) and _apart(learners) else map

    def _bucket(self, learners: Sequence[Learner], waste: float = _WASTE) -> Bucket | None:
        return None if self.path == "plain" else Bucket.around(learners, self.outline, waste)

    def _is_native(self, learner: Learner) -> bool:
        return self.path == "compiled" and learner.device.type == "cpu"

    def _all_at_once(self, learners: Sequence[Learner], bucket: Bucket) -> AllAtOnce:
        layouts = {name: bucket.layouts[name] for name in learners[0].policy.networks}
        key = json.dumps([layout.padding.outline for layout in layouts.values()], sort_keys=True)
        if key not in self._forwards:
            on_failure = self._stop_compiling if self._is_native(learners[0]) else None
            self._forwards[key] = AllAtOnce(learners[0], bucket, on_failure)
        weights, constants = {}, {}
        for name, layout in layouts.items():
            modules = [each.networks[name] for each in learners]
            weights[name] = layout.pack([dict(module.named_parameters()) for module in modules])
            constants[name] = layout.constants(modules, learners[0].device)
        self._forwards[key].use(weights, constants, scales_of(learners))
        return self._forwards[key]

    def _wait(self) -> None:
        if self._running:
            self._running.wait()
            self._running = None

    def _rounds_for(self, stack: Stack, batches: Tensors) -> Rounds:
        fields = [(name, str(value.dtype), value.shape[1:]) for name, value in batches.items()]
        key = json.dumps([self.path, self.outline, fields, list(stack.state)], sort_keys=True)
        if key not in self._rounds:
            kind: Any = TracedRounds if self.path == "stacked" else ReplayedRounds
            try:
                native = self._is_native(stack.learners[0])
                self._rounds[key] = (NativeRounds if native else kind)(stack, batches)
            except CompileError as error:
                self._stop_compiling(error)
                return self._rounds_for(stack, batches)
        return self._rounds[key]

    def _stop_compiling(self, error: Exception) -> None:
        _log.warning("%s, so updates run stacked, which is slower.", error)
        _log.debug("The failure in full:", exc_info=error)
        self.path = "stacked"
        self._forwards.clear()
