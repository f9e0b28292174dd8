"""The sections of a manifest. Hyperparameters and networks are checked by their own classes."""

import collections
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator, Field

from agilerl.errors import UsageError, integer, number, refuse_unknown
from agilerl.storage import FORMAT, refuse_newer


def _whole(low: int, high: float = 1e15) -> BeforeValidator:
    return BeforeValidator(lambda value: integer("it", value, low, high))


def plain_key(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip()).lower()


def plain_keys(value: object) -> Any:
    """Keys in lower case with underscores, at every level. Empty entries are as if left out."""
    if not isinstance(value, Mapping):
        return _plain_value(value)
    # For an activation, null is a choice of its own.
    value = {
        k: "Identity" if v is None and "activation" in plain_key(k) else v for k, v in value.items()
    }
    return {key: plain_keys(child) for key, child in _plain_level(value).items()}


def _plain_value(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_plain_value(child) for child in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _plain_level(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    keys = [plain_key(key) for key in mapping]
    if repeated := [key for key, count in collections.Counter(keys).items() if count > 1]:
        raise UsageError(f"{repeated[0]!r} is given twice.")
    return {k: v for k, v in zip(keys, mapping.values(), strict=True) if v is not None}


def _numbers(value: Any) -> object:
    """PyYAML reads 1e-3 as text. An environment's options have no declared type to go by."""
    if isinstance(value, Mapping):
        return {key: _numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return [_numbers(child) for child in value]
    if hasattr(value, "dtype") and not getattr(value, "shape", 1):
        return value.item()
    exponent = isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value)
    return float(value) if exponent else value


Count = Annotated[int, _whole(1)]
Natural = Annotated[int, _whole(0, 2**64)]
Number = Annotated[float, BeforeValidator(lambda value: number("it", value))]
Share = Annotated[float, BeforeValidator(lambda value: number("it", value, 0, 1))]
Seconds = Annotated[float, BeforeValidator(lambda value: number("it", value, 0.001, 1e9))]
Word = Annotated[str, BeforeValidator(lambda value: str(value).strip().lower())]
Settings = Annotated[dict[str, object], BeforeValidator(plain_keys)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> dict[str, object]:
        if not isinstance(given, Mapping):
            raise UsageError(f"Expected a mapping of settings, not {given!r}.")
        given = _plain_level(given)
        refuse_unknown("key", given, cls.model_fields)
        return given


class TaskSettings(_Section):
    name: Annotated[str, BeforeValidator(lambda value: str(value).strip())] = ""
    config: Annotated[dict[str, object], BeforeValidator(_numbers)] = {}
    entrypoint: str | None = None
    wrappers: Annotated[list[object], BeforeValidator(_numbers)] = []


def _task_settings(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


class Environment(TaskSettings):
    num_envs: Annotated[int, _whole(1, 65_536)] | None = None
    vectorization: Word = "auto"
    dataset: str | None = None
    folder: str | None = None
    eval_task: Annotated[TaskSettings, BeforeValidator(_task_settings)] | None = None
    actions: Annotated[object, BeforeValidator(lambda v: _numbers(_plain_value(v)))] = None
    instances: Annotated[int, _whole(1, 65_536)] | None = None
    seeded: bool | None = None
    timeout: Seconds | None = None
    max_fault_rate: Share | None = None


class Training(_Section):
    steps: Count | None = None
    max_steps: Count | None = None
    seconds: Seconds | None = None
    estimated_steps: Count | None = None
    evo_steps: Count | None = None
    pop_size: Annotated[int, _whole(1, 4096)] = 8
    target_score: Number | None = None
    fitness: Annotated[str, BeforeValidator(lambda value: str(value).strip())] | None = None
    start_from: str | None = None
    hindsight: Annotated[Share, BeforeValidator(lambda v: 0 if v is False else v)] | None = None
    held_out: Annotated[float, BeforeValidator(lambda v: number("it", v, 0.01, 0.9))] | None = None
    eval_steps: Count | None = None
    eval_loop: Count | None = None
    eval_episodes: Count | None = None
    score_episodes: Count | None = None
    learning_delay: Natural = 0
    conservative: bool | None = None
    recipe: bool | None = None
    eps_start: Number | None = None
    eps_end: Number | None = None
    eps_decay: Number | None = None
    seed: Natural | None = None
    seeds: Annotated[int, _whole(2, 1000)] | None = None
    selection: str | None = None
    device: Word = "auto"
    engine: Word = "auto"
    threads: Annotated[int, _whole(1, 4096)] | None = None
    workers: Annotated[int, _whole(0, 4096)] | None = None
    ray: str | None = None
    worker_cpus: Annotated[int, _whole(1, 4096)] | None = None
    worker_gpus: Share | None = None
    worker_timeout: Seconds | None = None

    @pydantic.model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for one, other in ALTERNATIVES:
            if getattr(self, one) and getattr(self, other):
                raise UsageError(f"Give {one} or {other}, not both.")
        if self.estimated_steps and not self.seconds:
            raise UsageError("estimated_steps has no meaning without seconds.")
        return self

    @pydantic.model_validator(mode="after")
    def _workers_fit(self) -> Self:
        if (self.workers or 0) > self.pop_size:
            raise UsageError(f"{self.workers} workers need as many members, not {self.pop_size}.")
        if self.on_workers and self.device not in ("auto", "cpu", "cuda"):
            raise UsageError(f"On workers the device is auto, cpu or cuda, not {self.device!r}.")
        if self.worker_gpus == 0 and self.device == "cuda":
            raise UsageError("Workers with worker_gpus of 0 cannot use the device cuda.")
        for name in () if self.on_workers else FOR_WORKERS:
            if getattr(self, name) is not None:
                raise UsageError(f"{name} has no meaning without workers.")
        return self

    @property
    def planned_steps(self) -> int:
        """Once the defaults are filled in: the steps for which schedules are made."""
        return min(filter(None, (self.steps, self.estimated_steps)))

    @property
    def on_workers(self) -> bool:
        return bool(self.ray if self.workers is None else self.workers)


FOR_WORKERS = ("ray", "worker_cpus", "worker_gpus", "worker_timeout")
ALTERNATIVES = [("steps", "max_steps"), ("eval_episodes", "eval_loop")]


class Mutation(_Section):
    probabilities: Settings = {}
    rl_hp_selection: Settings | None = None
    try_first: list[str] | None = None
    hyperparameter_share: Share = 0.3
    redraw: Share = 0.25
    mutation_sd: Number = 0.1
    activation_selection: list[str] = ["ReLU", "ELU", "GELU"]
    rand_seed: Natural | None = None
    spread: bool | None = None


class Replay(_Section):
    max_size: Count | None = None


class TournamentSettings(_Section):
    tournament_size: Count = 3
    elitism: bool = True
    turnover: Share = 0.25
    mutate_all: bool | None = None
    period: Count | None = None


class MultiFrequencySettings(_Section):
    periods: list[Count] = [1, 5]
    winners: Count | None = None
    survivors: Natural | None = None
    migrants: Natural | None = None
    losers: Count | None = None


class ArchitectureChange(_Section):
    method: str
    arguments: dict[str, object] = {}


class ScheduleEntry(_Section):
    generation: Count
    hyperparameters: dict[str, object] = {}
    architecture: list[ArchitectureChange] = []


class Manifest(_Section):
    format: Count = FORMAT
    """The format that the run began in. A resumed run keeps that release's behaviour."""
    algorithm: Settings
    environment: Environment = Field(default_factory=Environment)
    training: Training = Field(default_factory=Training)
    network: Settings = {}
    mutation: Mutation = Field(default_factory=Mutation)
    replay_buffer: Replay = Field(default_factory=Replay)
    tournament_selection: TournamentSettings = Field(default_factory=TournamentSettings)
    multi_frequency: MultiFrequencySettings | None = None
    schedule: list[ScheduleEntry] | None = None
    reporters: dict[str, dict[str, object] | None] = {}
    objects: Annotated[dict[str, str], BeforeValidator(plain_keys)] = {}
    """What the run was given as Python objects, and needs again: keyword to description."""
    plugins: dict[str, str] = {}
    """For each name that the run takes from a plugin, that plugin's distribution."""

    @pydantic.model_validator(mode="after")
    def _schedule_fits(self) -> Self:
        generations = [change.generation for change in self.schedule or ()]
        if len(set(generations)) < len(generations):
            raise UsageError("The schedule names a generation twice.")
        if generations and self.training.pop_size > 1:
            raise UsageError("A schedule is for one agent, so training.pop_size must be 1.")
        return self

    @classmethod
    def check(cls, given: object, source: str) -> Self:
        if isinstance(given, Mapping) and isinstance(given.get("format"), int):
            refuse_newer(given["format"], source)
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
            where = ".".join(map(str, error["loc"]))
            cause = str(error.get("ctx", {}).get("error", f"{error['msg']}."))
            if error["type"] == "missing":
                cause = "it is required."
            message = f"{where} {cause[3:]}" if cause.startswith("it ") else f"{where}: {cause}"
            raise UsageError(f"{source}: {message.lstrip(': ')}") from None

    def registered_names(self) -> list[tuple[str, str]]:
        """The (kind, name) of everything that some plugin must offer."""
        return [
            ("algorithm", str(self.algorithm.get("name"))),
            *([("selection", self.training.selection)] if self.training.selection else []),
            *(("mutation", name) for name in self.mutation.probabilities),
            *(("reporter", name) for name in self.reporters),
        ]

    def updated(self, **sections: object) -> Self:
        """A copy, unchecked. A mapping is merged into its section; any other value replaces it."""
        changes = {}
        for name, new in sections.items():
            if isinstance(new, Mapping):
                old = getattr(self, name)
                new = old.model_copy(update=new) if isinstance(old, _Section) else {**old, **new}
            changes[name] = new
        return self.model_copy(update=changes)

    def data(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


def override(
    manifest: Mapping[str, object],
    changes: Mapping[str, object],
    names_of: Callable[[str], Collection[str]] = lambda name: [name],
) -> dict[str, object]:
    """Apply changes by dotted path. A path without a dot names a hyperparameter, and `names_of`
    gives all the names that one has.
    """
    result = _plain_level(manifest)
    for path, value in changes.items():
        section, *keys = path.split(".") if "." in path else ("algorithm", path)
        section, keys[0] = plain_key(section), plain_key(keys[0])
        if section == "training" and keys[0].startswith("eps_"):
            section = "algorithm"
        level = result[section] = _plain_level(_mapping(result.get(section), section))
        # An override also displaces whatever else would decide the same thing.
        for name in names_of(keys[0]) if section == "algorithm" else ():
            if name != keys[0]:
                level.pop(name, None)
            _without(result, ["mutation", "rl_hp_selection", name])
            if isinstance(result.get("schedule"), list):
                result["schedule"] = [_unscheduled(entry, name) for entry in result["schedule"]]
            if name.startswith("eps_"):
                _without(result, ["training", name])
        for pair in ALTERNATIVES:
            if keys[0] in pair:
                level.pop(pair[pair[0] == keys[0]], None)
        for key in keys[:-1]:
            given = _task_settings(level.get(key)) if key == "eval_task" else level.get(key)
            level[key] = dict(_mapping(given, path))
            level = level[key]
        level[keys[-1]] = value
    if str(changes.get("training.workers")).strip() == "0":
        for name in FOR_WORKERS:
            if f"training.{name}" not in changes:
                result["training"].pop(name, None)
    return result


def _unscheduled(change: object, name: str) -> dict[str, object]:
    change = _plain_level(_mapping(change, "schedule"))
    values = _mapping(change.get("hyperparameters"), "schedule")
    return change | {"hyperparameters": {k: v for k, v in values.items() if plain_key(k) != name}}


def _mapping(value: object, where: str) -> Mapping[str, object]:
    if value is not None and not isinstance(value, Mapping):
        raise UsageError(f"{where}: Expected a mapping of settings, not {value!r}.")
    return value or {}


def _without(level: dict[str, Any], path: list[str]) -> None:
    if len(path) == 1:
        level.pop(path[0], None)
    elif isinstance(level.get(path[0]), Mapping):
        level[path[0]] = _plain_level(level[path[0]])
        _without(level[path[0]], path[1:])
