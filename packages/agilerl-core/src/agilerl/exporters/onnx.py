"""The exporters `onnx` and `onnx_masked`."""

import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.supervised import EngineAlgorithm
from agilerl.envs.masks import mask_width
from agilerl.errors import UsageError
from agilerl.exporters.greedy import GreedyPolicy, TraceCheck
from agilerl.plugins.extras import import_extra
from agilerl.protocols import Algorithm
from agilerl.storage import PathLike, write_atomically

_log = logging.getLogger("agilerl")
OPSET = 18
"""The oldest that torch writes without converting, so that the most runtimes read it."""
_INSTEAD = "Use `agilerl.load` and the agent's `act`"
_aten = torch.ops.aten


def write(
    agent: Algorithm, path: PathLike, masked: bool = False, deterministic: bool = True
) -> None:
    agent = _exportable(agent, masked)
    if agent.needs_mask and not masked:
        masked = True
        _log.warning("This agent has learned with masks, so the file takes an action_mask too.")
    if (path := Path(path)).is_dir():
        raise UsageError(f"{path} is a folder. Name a file, such as {path / 'policy.onnx'}.")
    for module in ("onnx", "onnxscript"):
        import_extra(module, "ONNX export", "onnx")
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _quietly(), _refusing(agent):
        greedy = GreedyPolicy(agent, masked)
        check = TraceCheck(greedy)
        program = _trace(greedy, check.inputs)
        if fault := check.fault(program.module()):
            raise UsageError(fault)
        if not deterministic:  # draws cannot be compared, but all else in the graph has been
            greedy.deterministic = False
            program = _trace(greedy, check.inputs)
        content = _translate(program, greedy)
    write_atomically(path, content)


def write_masked(agent: Algorithm, path: PathLike, deterministic: bool = True) -> None:
    write(agent, path, True, deterministic)


def _exportable(agent: Algorithm, masked: bool) -> RLAlgorithm:
    if not isinstance(agent, RLAlgorithm):
        reason = f"does not map observations to actions. {_INSTEAD}, or for a language model, "
        reason += "--merged"
    elif agent.players:
        reason = f"is a team. {_INSTEAD}"
    elif isinstance(agent, EngineAlgorithm):
        reason = f"is a bandit, or reads its inputs in another way of its own. {_INSTEAD}"
    elif masked and not mask_width(agent.action_space):
        reason = f"has nothing to mask in {agent.action_space}. Use --onnx"
    else:
        return agent
    raise UsageError(f"Cannot export to ONNX: this {agent.algo} {reason}.")


@contextlib.contextmanager
def _refusing(agent: RLAlgorithm) -> Iterator[None]:
    """Shorten any failure to one line. Torch's report, which runs to pages, stays as the cause."""
    try:
        yield
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        reason = str(root).strip().partition("\n")[0].rstrip(".")
        if not isinstance(root, UsageError):
            reason = (
                f"its acting cannot be traced ({type(root).__name__}: {reason[:300]}). A network "
                "must not branch on a tensor's value, and must write `x.shape[0]` for `len(x)`"
            )
        raise UsageError(
            f"Cannot export this {agent.algo} to ONNX: {reason}. {_INSTEAD} instead."
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before, sink = logging.root.manager.disable, io.StringIO()
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(before)


def _trace(greedy: GreedyPolicy, inputs: list[Tensor]) -> ExportedProgram:
    example = tuple(x[:5].clone() for x in inputs)
    batched = tuple({0: Dim.DYNAMIC} for _ in example)
    program = torch.export.export(greedy, example, dynamic_shapes=(batched,), strict=False)
    _drop_unread_columns(program.graph)
    program.graph_module.recompile()
    return program


def _drop_unread_columns(graph: fx.Graph) -> None:
    """PPO's policy concatenates all its results. Keeping only the action drops the critic."""
    for node in graph.find_nodes(op="call_function", target=_aten.narrow.default):
        joined, axis, start, length = node.args
        if joined.target is not _aten.cat.default or joined.args[1:] != (axis,) or axis != 1:
            continue
        parts = joined.args[0]
        edges = [0, *itertools.accumulate(part.meta["val"].shape[1] for part in parts)]
        alike = len({part.meta["val"].dtype for part in parts}) == 1
        if alike and length and start in edges and start + length in edges:
            node.target = _aten.cat.default
            node.args = parts[edges.index(start) : edges.index(start + length)], 1
    graph.eliminate_dead_code()


def _translate(program: ExportedProgram, greedy: GreedyPolicy) -> bytes:
    import onnx

    translated = torch.onnx.export(
        program,
        dynamo=True,
        opset_version=OPSET,
        input_names=greedy.inputs,
        output_names=greedy.outputs,
    )
    assert translated is not None
    model = translated.model_proto
    graph = model.graph
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    graph.ClearField("value_info")  # it has other names for the batch axis
    # These hold tracebacks, with the paths of the exporting machine.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    onnx.checker.check_model(model)
    return model.SerializeToString()
