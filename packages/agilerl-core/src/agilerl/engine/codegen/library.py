"""Turns functions of tensors into the tables of steps that `cpp/threads.h` runs."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from agilerl.engine.codegen.compiler import address_of, compiler
from agilerl.engine.codegen.loops import Generated, generate
from agilerl.engine.codegen.lowering import lower
from agilerl.engine.codegen.rewrites import rewrites
from agilerl.engine.codegen.schedule import fused, lay_out
from agilerl.engine.codegen.steps import Call, Loop
from agilerl.engine.codegen.toolchain import CompileError
from agilerl.engine.codegen.values import Array, Buffer
from agilerl.engine.trace import leaves, trace
from agilerl.limits import cores

_Kernel = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_int64), ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
)
_ADDRESS, _SCRATCH, _FIRST_INPUT = range(3)
"""The bases from which an operand's offset counts."""
_local = threading.local()


class Stage(NamedTuple):
    function: Callable[..., object]
    multiple: tuple[Tensor, Tensor] | None = None
    """Two int64 inputs. If given, the stage runs only when the first divides by the second."""


class Library:
    """Functions of one member's tensors, run in order, whose outputs replace the first inputs.

    With `bfloat16`, large products round their operands to that, where the processor has it.
    """

    def __init__(
        self,
        stages: Callable[..., object] | Sequence[Stage],
        *examples: object,
        bfloat16: bool = False,
    ) -> None:
        self._compiler, inputs = compiler(), leaves(examples)
        self._core, self._products = map(self._compiler.runtime, ("core", "products"))
        self._rounding = self._compiler.runtime("products", bfloat16)  # all build while this traces
        stages = [Stage(stages)] if callable(stages) else stages
        self.scratch_bytes = self.work = 0
        """`work` is about the number of multiply-adds in one run."""
        self.failures: list[BaseException] = []
        """What torch has raised in the steps that it runs."""
        self._held: list[object] = []  # all that `steps` has the address of
        graphs = [trace(stage.function, *examples, rewrites=rewrites()) for stage in stages]
        try:
            programs = [self._prepare(fused(lower(graph, inputs))) for graph in graphs]
            rows = self._link(stages, programs, inputs)
            runtime = self._core.result()
        except Exception as error:
            cause = str(error).partition("\n")[0].strip()
            raise CompileError(f"Compiling failed ({cause})") from error
        self.steps = np.array(rows, np.int64).reshape(-1, 6)
        self.function, self.team_bytes = runtime["run"], runtime["team_bytes"]()
        self.function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p]
        self.function.restype = None

    def _prepare(self, steps: Sequence[Call | Loop]) -> "_Prepared":
        offsets, size = lay_out(steps)
        self.scratch_bytes = max(self.scratch_bytes, size)
        calls = [generate(s, offsets) if isinstance(s, Loop) else Generated("", s) for s in steps]
        self.work += sum(call.work for _, call in calls)
        return _Prepared(calls, offsets)

    def _link(
        self, stages: Sequence[Stage], programs: Sequence["_Prepared"], inputs: Sequence[Tensor]
    ) -> list[list[int]]:
        loops = self._compiler.kernels(body for p in programs for body, _ in p.calls if body)
        bases = {id(tensor): base for base, tensor in enumerate(inputs, _FIRST_INPUT)}
        rows = []
        for stage, (calls, offsets) in zip(stages, programs, strict=True):
            if stage.multiple:
                operands = self._table([(bases[id(x)], 0) for x in stage.multiple])
                rows.append([0, len(calls), 1, 2, operands, 0])
            for body, call in calls:
                arrays = [*call.reads, *call.writes]
                kernel = loops[body] if body else self._kernel(call, len(arrays))
                operands = self._table([self._operand(array, offsets) for array in arrays])
                numbers = [n if isinstance(n, int) else self._hold(n) for n in call.numbers]
                parts = min(call.parts, call.units)
                rows.append(
                    [kernel, call.units, parts, len(arrays), operands, self._table(numbers)]
                )
        return rows

    def _kernel(self, call: Call, arrays: int) -> int:
        if isinstance(kernel := call.kernel, str):
            products = self._rounding if call.may_round else self._products
            return address_of((products if kernel == "product" else self._core).result()[kernel])
        failures = self.failures

        def guarded(addresses: Sequence[int], *_: object) -> None:
            try:
                kernel(addresses[:arrays])
            except BaseException as error:  # it cannot pass through the compiled code
                failures[:] = failures or [error]

        self._held.append(callback := _Kernel(guarded))
        return address_of(callback)

    def _operand(self, array: Array, offsets: dict[Buffer, int]) -> tuple[int, int]:
        buffer, start = array.address()
        if buffer.input is not None:
            return _FIRST_INPUT + buffer.input, start
        if buffer.data is not None:
            return _ADDRESS, self._hold(buffer.data.numpy()) + start
        return _SCRATCH, offsets[buffer] + start

    def _table(self, words: ArrayLike) -> int:
        return self._hold(np.array(words, np.int64))

    def _hold(self, array: NDArray[np.generic]) -> int:
        self._held.append(array)
        return array.ctypes.data


class _Prepared(NamedTuple):
    calls: list[Generated]
    offsets: dict[Buffer, int]


class Job:
    """`calls[i]` runs of a library for row i, whose owner is `owners[i]`.

    Its inputs are, in this order: [rows, ...], [owners, ...], and [calls, owners, ...]. Of the
    last, it may read only a leading part of each owner's.
    """

    def __init__(
        self,
        library: Library,
        calls: Sequence[int],
        by_row: Sequence[Tensor],
        by_owner: Sequence[Tensor] = (),
        by_call: Sequence[Tensor] = (),
        owners: ArrayLike = 0,
    ) -> None:
        self.library, rows = library, len(calls)
        self._tensors = [*by_row, *by_owner, *by_call]  # held: the table has only their addresses
        assert all(tensor.is_contiguous() for tensor in self._tensors)
        table = [(t.data_ptr(), t.nbytes // rows, 0, 0) for t in by_row]
        table += [(t.data_ptr(), 0, 0, t.nbytes // len(t)) for t in by_owner]
        table += [(t.data_ptr(), 0, t.nbytes // len(t), t[0, 0].nbytes) for t in by_call]
        self._inputs, self.calls = np.array(table, np.int64), np.array(calls, np.int64)
        self.owners = np.full(rows, owners, np.int64)
        steps, shares = library.steps, bool((library.steps[:, 2] > 1).any())
        self._teams = torch.zeros(shares * rows * library.team_bytes, dtype=torch.uint8)
        self._team_words = self._teams.numpy() if shares else None
        words = [steps.ctypes.data, len(steps), steps[:, 3].max(initial=0)]
        words += [self._inputs.ctypes.data, len(table), self.calls.ctypes.data]
        words += [self.owners.ctypes.data, rows, self._teams.data_ptr() * shares, 0]
        self.words = np.array(words, np.int64)

    def rewind(self, owners: ArrayLike, calls: ArrayLike | None = None) -> None:
        """So that it can run again."""
        self.words[-1], self.owners[:] = 0, owners
        if calls is not None:
            self.calls[:] = calls
        if self._team_words is not None:
            self._team_words[:] = 0


class Work:
    """Jobs that any number of threads do together."""

    def __init__(self, *jobs: Job) -> None:
        self.jobs, self._function = jobs, jobs[0].library.function
        self._addresses = np.array([job.words.ctypes.data for job in jobs], np.int64)
        self._arguments = self._addresses.ctypes.data, len(jobs)
        self._scratch_bytes = max(job.library.scratch_bytes for job in jobs)

    def run(self) -> None:
        """Join in until nothing is left. This holds no interpreter lock.

        The work is done when all the threads that have called this have returned.
        """
        if getattr(_local, "size", -1) < self._scratch_bytes:
            _local.scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8)
            _local.size, _local.address = self._scratch_bytes, _local.scratch.data_ptr()
        self._function(*self._arguments, _local.address)
        for job in self.jobs:
            if job.library.failures:
                raise job.library.failures.pop()


class Threads:
    """The other cores, which start on some work while the caller goes on."""

    def __init__(self) -> None:
        self._count = cores() - 1
        self._pool = ThreadPoolExecutor(max(self._count, 1), "agilerl-compiled")

    def start(self, work: Work) -> Callable[[], None]:
        """Returns a function that joins in, and returns when the work is done."""
        useful = sum(
            len(job.calls) * int(job.library.steps[:, 2].max(initial=1)) for job in work.jobs
        )
        pending = [self._pool.submit(work.run) for _ in range(min(self._count, useful))]

        def finish() -> None:
            work.run()
            for helper in pending:
                if not helper.cancel():
                    helper.result()

        return finish
