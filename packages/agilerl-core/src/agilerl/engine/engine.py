"""Chooses the path, and runs one generation's updates on it."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from agilerl.batch import WEIGHT_NOISE
from agilerl.devices import CaptureError
from agilerl.engine.bucket import Group, group_members, remembered
from agilerl.engine.codegen.library import Threads, Work
from agilerl.engine.codegen.toolchain import CompileError
from agilerl.engine.inference import (
    Array,
    Forward,
    Programs,
    StackedForward,
    Weights,
    member_by_member,
)
from agilerl.engine.learner import Learner, Tensors
from agilerl.engine.runners import CompiledRunner, GraphRunner, Runner, StackedRunner
from agilerl.engine.stack import Stack
from agilerl.engine.trace import ImpureError, leaves
from agilerl.errors import UsageError, unknown
from agilerl.limits import cores
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
PATHS = ("auto", "plain", "stacked", "compiled", "compiled_bf16")

_WORTH_COMPILING = 3_000
"""Updates of up to two small networks whose plain cost is that of tracing and compiling."""
_LARGE_UPDATE = 10
"""How many of those an update of a large network, or on large images, counts for."""
_BLOCK, _BLOCK_INPUTS = 128, 16_000_000
"""The most updates in a block, over all members, and the most numbers in their observations.
That is enough to hide the cost of handing it to a thread.
"""


def choose_path(wanted: str, learners: Sequence[Learner], updates: float) -> str:
    """The path for a run of about this many updates. It never depends on the clock or a cache."""
    if wanted not in PATHS:
        raise unknown("engine", wanted, PATHS)
    if learners[0].ranks.count > 1:
        if wanted not in ("auto", "plain"):
            raise UsageError(f"Several processes update on the plain engine, not on {wanted!r}.")
        return "plain"
    has_bfloat16 = learners[0].device.type == "cpu" and torch.cpu.get_capabilities().get(
        "avx512_bf16"
    )
    if wanted == "compiled_bf16" and not has_bfloat16:
        raise UsageError(f'engine={wanted!r} needs a CPU with AVX-512 BF16. Use "compiled".')
    updates *= max(1, len(learners[0].optimizer_state) / 2)
    updates *= _LARGE_UPDATE if _heavy(learners) else 1
    if wanted == "plain" or (wanted == "auto" and updates < _WORTH_COMPILING):
        return "plain"
    if group_members(learners, ()) is not None:
        return "compiled" if wanted == "auto" else wanted
    if wanted != "auto":
        raise UsageError(f"These networks cannot be stacked, so engine={wanted!r} cannot run.")
    return "plain"


def choose_threads(path: str, learners: Sequence[Learner]) -> int:
    """Torch's own threads. They only cost time unless it has heavy work and too few members."""
    if path.startswith("compiled") or not _heavy(learners):
        return 1
    threads = min(torch.get_num_threads(), cores())
    return max(1, threads // (len(learners) if _thread_safe(learners) else 1))


def _is_slow_stacked(learners: Sequence[Learner]) -> bool:
    """On a CPU, `vmap` slows convolutions, which are told by a kernel's four axes."""
    convolves = any(parameter.ndim > 3 for parameter in learners[0].parameters())
    return _heavy(learners) or (convolves and learners[0].device.type == "cpu")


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
        self.outlines: list[State] = []
        """Of the latest buckets. With `path`, they are all the state that a checkpoint needs."""
        self._runners: dict[str, Runner] = {}
        self._lacks_compiler = False
        self._stacks: list[Stack] = []
        self._finish_block: Callable[[], None] | None = None
        self._threads, self._member_threads = (
            Threads(),
            ThreadPoolExecutor(cores(), "agilerl-members"),
        )
        self._programs = Programs(None, self._stop_compiling, self._stop_tracing)

    def begin(self, learners: Sequence[Learner], keep_errors: bool = False) -> None:
        self._learners, self._stacks, self.device = learners, [], learners[0].device
        self._losses: list[dict[str, list[Tensor]]] = [{} for _ in learners]
        self._each = self._mapper(learners)
        if groups := self._groups(learners):
            self.outlines = remembered(groups, self.outlines)
            self.batch_size = max(group.bucket.batch_size for group in groups)
            inputs = self.batch_size * learners[0].sequence_length * learners[0].encoding.width
            fitting = max(1, _BLOCK_INPUTS // (inputs * len(learners)))
            self.block_size = min(max(8, _BLOCK // len(learners)), fitting)
            # The costliest go first, so that threads finish together.
            groups = sorted(groups, key=lambda group: group.bucket.work(), reverse=True)
            self._stacks = [Stack(learners, g, self.block_size * keep_errors) for g in groups]
            self.forward = self._stacked_forward(learners, groups)
        else:
            self.batch_size = max(learner.batch_rows for learner in learners)
            self.block_size, self.forward = 1, member_by_member(learners, self._each)

    def update(self, batches: Tensors, counts: Sequence[int]) -> None:
        """Give member i the first `counts[i]` of `batches`: [updates, members, batch_size, ...].

        This may return before they are done.
        """
        if runners := self._runners_for(batches):
            self.catch_up()
            jobs = [
                runner.start(stack, [counts[i] for i in stack.members], batches)
                for runner, stack in zip(runners, self._stacks, strict=True)
            ]
            if any(jobs):
                self._finish_block = self._threads.start(Work(*filter(None, jobs)))
        else:
            shape = len(counts), max(counts), self.batch_size
            self._errors = torch.zeros(shape, device=self.device)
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
        self._gather_errors()
        return self._errors.cpu().numpy().copy()

    def _gather_errors(self) -> None:
        if self._stacks and "errors" in self._stacks[0].state:
            shape = len(self._learners), self.block_size, self.batch_size
            self._errors = torch.zeros(shape, device=self.device)
            for stack in self._stacks:
                self._errors[stack.members, :, : stack.bucket.batch_size] = stack.state["errors"]

    def catch_up(self, statistics: bool = False) -> None:
        """Finish the last block and act on its weights, and on the members' new `statistics`."""
        self._wait()
        weights = []
        for stack in self._stacks:
            if statistics:
                stack.read_settings()
            state, fixed, names = stack.state, stack.fixed, stack.learners[0].policy.networks
            networks = {name: (state[name], stack.constants(name, state, fixed)) for name in names}
            weights.append(Weights(networks, fixed["hp"]["observation_scales"]))
        if weights and isinstance(self.forward, StackedForward):
            self.forward.use(weights)

    def end(self) -> list[dict[str, float]]:
        """Bring the members up to date, and return each one's mean loss by phase."""
        self._wait()
        losses = [{name: float(v.mean()) for name, v in own.items()} for own in self.plain_losses()]
        for stack in self._stacks:
            for member, own in zip(stack.members, stack.write_back(), strict=True):
                losses[member] = own
        self._stacks = []
        return losses

    def plain_losses(self) -> list[Tensors]:
        """Each member's mean losses on the plain path, where players' are kept apart."""
        return [{name: torch.stack(v).mean(0) for name, v in own.items()} for own in self._losses]

    def forward_for(self, learners: Sequence[Learner]) -> Forward:
        """Acting without training, for any learners of this population's kind."""
        if groups := self._groups(learners):
            return self._stacked_forward(learners, groups)
        return member_by_member(learners, self._mapper(learners))

    def _mapper(self, learners: Sequence[Learner]) -> Callable[..., Iterable[Any]]:
        return self._member_threads.map if _heavy(learners) and _thread_safe(learners) else map

    def _groups(self, learners: Sequence[Learner]) -> list[Group] | None:
        if self.path == "stacked" and self._lacks_compiler and _is_slow_stacked(learners):
            self.path, self.outlines = "plain", []
        return None if self.path == "plain" else group_members(learners, self.outlines)

    def _generates_code(self, learner: Learner) -> bool:
        return self.path.startswith("compiled") and learner.device.type == "cpu"

    def _stacked_forward(self, learners: Sequence[Learner], groups: Sequence[Group]) -> Forward:
        weights = []
        for bucket, members in groups:
            networks = {}
            for name in learners[0].policy.networks:
                modules = [learners[i].networks[name] for i in members]
                layout = bucket.layouts[name]
                flat = layout.pack([dict(module.named_parameters()) for module in modules])
                networks[name] = flat, layout.constants(modules, learners[0].device)
            scales = [learners[i].statistics()["observation_scales"] for i in members]
            weights.append(Weights(networks, torch.stack(scales)))
        self._programs.threads = self._threads if self._generates_code(learners[0]) else None
        self._programs.captures = self.path == "compiled"
        return StackedForward(learners, groups, weights, self._programs)

    def _wait(self) -> None:
        finish, self._finish_block = self._finish_block, None
        if finish:
            finish()

    def _runners_for(self, batches: Tensors) -> list[Runner]:
        """One for each stack. There are none if the engine is on the plain path, or goes there."""
        try:
            return [self._runner(stack, batches) for stack in self._stacks]
        except (CaptureError, CompileError) as error:
            self._stop_compiling(error)
            return self._runners_for(batches)
        except Exception as error:
            self._stop_tracing(error)
            return []

    def _runner(self, stack: Stack, batches: Tensors) -> Runner:
        generates_code = self._generates_code(stack.learners[0])
        fields = [(name, str(value.dtype), value.shape[2:]) for name, value in batches.items()]
        shapes = (
            [x.shape[generates_code:] for x in leaves(stack.state)],
            [*stack.fixed["trainable"]],
        )
        key = json.dumps([self.path, stack.bucket.outline, fields, shapes], sort_keys=True)
        if key not in self._runners:
            if generates_code:
                self._runners[key] = CompiledRunner(stack, batches, self.path == "compiled_bf16")
            elif self.path == "compiled":
                self._runners[key] = GraphRunner(stack, batches)
            else:
                self._runners[key] = StackedRunner(stack, batches)
        return self._runners[key]

    def _stop_compiling(self, error: Exception) -> None:
        _log.warning("%s, so updates run stacked, which is slower.", error)
        _log.debug("The failure in full:", exc_info=error)
        self._wait()
        self.path, self._programs.threads, self._lacks_compiler = "stacked", None, True
        self._programs.captures = False

    def _stop_tracing(self, error: Exception) -> None:
        """Go on by the plain path. A fault in the loss or the network is then raised there."""
        if isinstance(error, ImpureError | UsageError):
            raise error
        if self.path != "plain":
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
            _log.warning("Tracing failed (%s), so updates run plain, which is slower.", cause)
            _log.debug("The failure in full:", exc_info=error)
        self._wait()
        if self._stacks:
            self._errors = torch.zeros(0)
            self._gather_errors()
            self.forward = member_by_member(self._learners, self._each)
        for stack in self._stacks:
            stack.write_back()
        self.path, self._stacks, self.outlines = "plain", [], []
