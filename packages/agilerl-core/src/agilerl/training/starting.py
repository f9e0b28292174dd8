"""Starting a run from an agent that has been trained before."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from agilerl import storage
from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import declared, saved_values
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, State
from agilerl.runs.folder import RunFolder

_OF_THE_BUDGET = ("learn_step", "anneal_lr", "eps_decay")
"""Hyperparameters that were chosen for the earlier run's length."""
_OF_THE_VALUES = ("gamma", "rescale", "standardise", "num_atoms", "recurrent", "max_seq_len")
"""Those that say what a network reads and gives, and so pass from one algorithm to another."""
_WARM = {"random_steps": 0, "eps_start": 0.1}
"""A trained agent does not begin by acting at random."""


def agent_file(path: storage.PathLike) -> Path:
    """A run folder's champion, or else the path itself."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return path
    run = RunFolder(path)
    run.refuse_several()
    path = next((p for p in (run.best, path / run.best.name) if p.exists()), run.best)
    if run.config.exists() and not path.exists():
        raise UsageError(f"{run.path} has no champion yet. Go on with: {run.resume_command}")
    return path


def read_start(given: object) -> State:
    """`given` is a `Run`, an agent, or the path of either."""
    if isinstance(given, str | Path):
        return storage.read(agent_file(given), "agent")
    agent = getattr(given, "best", given)
    if not isinstance(agent, RLAlgorithm):
        raise UsageError(f"start_from takes a run, an agent or the path of one, not {given!r}.")
    return agent.state_dict()


def inherited_values(algorithm: type[Algorithm], start: State) -> dict[str, object]:
    """The defaults of a run that starts from this agent."""
    if not issubclass(algorithm, RLAlgorithm):
        raise UsageError(
            f"{algorithm.algo} takes no start_from. For a language model, give the run as `model`."
        )
    with storage.interpreting("The agent to start from"):
        registry().require("algorithm", start["algo"], start.get("plugin"))
        saved = saved_values(algorithm, start)
    specs = declared(algorithm)
    if start["algo"] == algorithm.algo:
        values = {name: spec.default for name, spec in specs.items() if spec.fixed}
        values |= {name: value for name, value in saved.items() if name not in _OF_THE_BUDGET}
    else:
        of_the_form = (name for name, spec in specs.items() if spec.unsaved is not None)
        values = {name: saved[name] for name in (*_OF_THE_VALUES, *of_the_form) if name in saved}
        values["share_encoders"] = False  # a new critic could not read a mutated encoder
    inherited = {}
    for name, value in (values | _WARM).items():
        with contextlib.suppress(KeyError, UsageError):  # another algorithm may have no such value
            inherited[name] = specs[name].check(value)
    return inherited


def start_members(members: Sequence[RLAlgorithm], start: State) -> None:
    with storage.interpreting("The agent to start from"):
        source: type[RLAlgorithm] = registry().load("algorithm", start["algo"])
        for member in members:
            member.start_from(start, source)
