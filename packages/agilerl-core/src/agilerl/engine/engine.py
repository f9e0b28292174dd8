"""Chooses the path, and runs one generation's updates on it."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from agilerl.batch import WEIGHT_NOISE
from agilerl.cores import cores
from agilerl.engine.bucket import Bucket
from agilerl.engine.codegen.library import CompileError
from agilerl.engine.inference import Array, Forward, StackedForward, member_by_member
from agilerl.engine.learner import Learner, Tensors
from agilerl.engine.runners import CompiledRunner, CudaGraphRunner, Runner, StackedRunner
from agilerl.engine.stack import Stack
from agilerl.engine.trace import ImpureError
from agilerl.errors import UsageError, unknown
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
PATHS = ("auto", "plain", "stacked", "compiled")

_WORTH_COMPILING = 3_000
"""Updates of up to two networks whose plain cost is that of tracing and compiling."""
_LONGEST_SEQUENCE = 32
"""Compiling sequences this long takes about a minute, and the time grows faster than they do."""
_WASTE = 2.0
"""How many times the work of the tightest bucket is worth doing, to spare a compilation."""
_BLOCK = 128
"""Updates in a block, over all members: enough to hide the cost of handing it to a thread."""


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
    updates *= max(1, len(learners[0].optimizer_state) / 2)
    slow_to_compile = updates < _WORTH_COMPILING or learners[0].sequence_length > _LONGEST_SEQUENCE
    return "plain" if slow_to_compile or images or _heavy(learners) else "compiled"


def choose_threads(learners: Sequence[Learner]) -> int:
    """Torch's own threads. They only cost time unless there is heavy work and too few members."""
    if not _heavy(learners):
        return 1
    return max(1, torch.get_num_threads() // (len(learners) if _thread_safe(learners) else 1))


def _convolves(learner: Learner) -> bool:
    """Told by a kernel's four axes, which holds for a plugin's module too. An LSTM's have three."""
    return any(p.ndim > 3 for network in learner.networks.values() for p in network.parameters())


def _heavy(learners: Sequence[Learner]) -> bool:
    return learners[0].device.type == "cpu" and any(learner.is_heavy() for learner in learners)


def _thread_safe(learners: Sequence[Learner]) -> bool:
    """Whether each may have a thread. A user's module may draw from torch's one generator."""
    parts = (part for net in learners[0].networks.values() for part in net.modules())
    ours = all(type(p).__module__.startswith(("agilerl.", "torch.nn.modules.cont")) for p in parts)
    alone = learners[0].ranks.count == 1  # or the processes' exchanges would get out of order
    return ours and alone and not learners[0].own_networks and len(learners) > 1


class Engine:
    """Between `begin` and `end`, the members' own networks may be out of date."""

    forward: Forward
    """Acts for the members, with their weights from before the block that is running."""
    batch_size: int
    """Rows in each member's batch, with any padding."""
    block_size: int
    """The most updates that one call of `update` should give a member."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.outline: State | None = None
        """The bucket in use. With `path`, it is all the state that a checkpoint needs."""
        self._runners: dict[str, Runner] = {}
        self._forwards: dict[str, StackedForward] = {}
        self._running: Runner | None = None
        self._stack: Stack | None = None
        self._threads = ThreadPoolExecutor(cores(), "agilerl-members")

    def begin(self, learners: Sequence[Learner], keep_errors: bool = False) -> None:
        self._learners, self._stack, self.device = learners, None, learners[0].device
        self._losses: list[dict[str, list[Tensor]]] = [{} for _ in learners]
        self._each = self._mapper(learners)
        if bucket := self._bucket(learners):
            self.outline = bucket.outline
            self.batch_size, self.block_size = bucket.batch_size, max(8, _BLOCK // len(learners))
            self._stack = Stack(learners, bucket, self.block_size * keep_errors)
            self.forward = self._stacked_forward(learners, bucket)
        else:
            self.batch_size = max(learner.batch_rows for learner in learners)
            self.block_size, self.forward = 1, member_by_member(learners, self._each)

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        """Give member i the first `counts[i]` of `batches`: [updates, members, batch_size, ...].

        This may return before they are done.
        """
        if (stack := self._stack) and (runner := self._runner(stack, batches)):
            self.catch_up()
            runner.start(stack, counts, batches)
            self._running = runner
        else:
            self._errors = torch.zeros(len(counts), max(counts), self.batch_size)
            list(self._each(lambda i: self._update_one(i, batches, counts[i]), range(len(counts))))

    def _update_one(self, i: int, batches: Tensors, count: int) -> None:
        learner = self._learners[i]
        rows = {k: slice(None if k == WEIGHT_NOISE else learner.batch_rows) for k in batches}
        for update in range(count):
            losses, errors = learner.update({k: v[update, i, rows[k]] for k, v in batches.items()})
            self._errors[i, update - count, : learner.batch_rows] = errors
            for name, loss in losses.items():
                self._losses[i].setdefault(name, []).append(loss)

    def errors(self) -> Array:
        """[members, updates, batch_size]. Each member's latest updates come last."""
        self._wait()
        return (self._stack.state["errors"] if self._stack else self._errors).cpu().numpy().copy()

    def catch_up(self, statistics: bool = False) -> None:
        """Finish the last block and act on its weights, and on the members' new `statistics`."""
        self._wait()
        if stack := self._stack:
            if statistics:
                stack.read_settings()
            assert isinstance(self.forward, StackedForward)
            scales = stack.fixed["hp"]["observation_scales"]
            self.forward.use(stack.state, stack.fixed["constants"], scales)

    def end(self) -> list[dict[str, float]]:
        """Bring the members up to date, and return each one's mean loss by phase."""
        self._wait()
        if stack := self._stack:
            self._stack = None
            return stack.write_back()
        return [{name: float(v.mean()) for name, v in own.items()} for own in self.plain_losses()]

    def plain_losses(self) -> list[Tensors]:
        """Each member's mean losses on the plain path, where players' are kept apart."""
        return [{name: torch.stack(v).mean(0) for name, v in own.items()} for own in self._losses]

    def forward_for(self, learners: Sequence[Learner]) -> Forward:
        """Acting without training, for any learners of this population's kind."""
        if bucket := self._bucket(learners, waste=math.inf):
            return self._stacked_forward(learners, bucket)
        return member_by_member(learners, self._mapper(learners))

    def _mapper(self, learners: Sequence[Learner]) -> Callable[..., Iterable[Any]]:
        return self._threads.map if _heavy(learners) and _thread_safe(learners) else map

    def _bucket(self, learners: Sequence[Learner], waste: float = _WASTE) -> Bucket | None:
        return None if self.path == "plain" else Bucket.around(learners, self.outline, waste)

    def _generates_code(self, learner: Learner) -> bool:
        return self.path == "compiled" and learner.device.type == "cpu"

    def _stacked_forward(self, learners: Sequence[Learner], bucket: Bucket) -> StackedForward:
        layouts = {name: bucket.layouts[name] for name in learners[0].policy.networks}
        key = json.dumps([bucket.outline["networks"][name] for name in layouts], sort_keys=True)
        if key not in self._forwards:
            on_failure = self._stop_compiling if self._generates_code(learners[0]) else None
            self._forwards[key] = StackedForward(learners[0], bucket, on_failure)
        weights, constants = {}, {}
        for name, layout in layouts.items():
            modules = [each.networks[name] for each in learners]
            weights[name] = layout.pack([dict(module.named_parameters()) for module in modules])
            constants[name] = layout.constants(modules, learners[0].device)
        scales = torch.stack([each.statistics()["observation_scales"] for each in learners])

        def fall_back(error: Exception) -> Forward:
            self._stop_tracing(error)
            return member_by_member(learners)

        self._forwards[key].use(weights, constants, scales)
        self._forwards[key].fall_back = fall_back
        return self._forwards[key]

    def _wait(self) -> None:
        if self._running:
            self._running.wait()
            self._running = None

    def _runner(self, stack: Stack, batches: Tensors) -> Runner | None:
        """None if the update cannot be traced, and the engine has gone over to the plain path."""
        fields = [(name, str(value.dtype), value.shape[1:]) for name, value in batches.items()]
        key = json.dumps([self.path, self.outline, fields, list(stack.state)], sort_keys=True)
        if key not in self._runners:
            try:
                if self._generates_code(stack.learners[0]):
                    self._runners[key] = CompiledRunner(stack, batches)
                elif self.path == "compiled":
                    self._runners[key] = CudaGraphRunner(stack, batches)
                else:
                    self._runners[key] = StackedRunner(stack, batches)
            except CompileError as error:
                self._stop_compiling(error)
                return self._runner(stack, batches)
            except Exception as error:
                self._stop_tracing(error)
        return self._runners.get(key)

    def _stop_compiling(self, error: Exception) -> None:
        _log.warning("%s, so updates run stacked, which is slower.", error)
        _log.debug("The failure in full:", exc_info=error)
        self.path = "stacked"
        self._forwards.clear()

    def _stop_tracing(self, error: Exception) -> None:
        """Go on by the plain path. A fault in the loss or the network is then raised there."""
        if isinstance(error, ImpureError | UsageError):
            raise error
        if self.path != "plain":
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
            _log.warning("Tracing failed (%s), so updates run plain, which is slower.", cause)
            _log.debug("The failure in full:", exc_info=error)
        self._wait()
        if stack := self._stack:
            stack.write_back()
            self._errors = stack.state.get("errors", torch.zeros(0))
            self.forward = member_by_member(self._learners, self._each)
        self.path, self._stack, self.outline = "plain", None, None
