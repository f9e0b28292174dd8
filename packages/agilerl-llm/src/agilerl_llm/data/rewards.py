"""The user's reward functions: loading them, calling them, and checking what they return."""

import collections
import copy
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from transformers import TrainerState

from agilerl.plugin_api import UsageError, number
from agilerl_llm.data.calls import Caller
from agilerl_llm.data.messages import Messages
from agilerl_llm.data.reward_model import RewardModel
from agilerl_llm.data.reward_signatures import (
    BATCHED,
    FORM,
    Binding,
    is_batched,
    required,
    signature_of,
)
from agilerl_llm.data.rows import Row
from agilerl_llm.data.tables import EVERY_COLUMN
from agilerl_llm.data.user_code import (
    brief,
    describe_error,
    import_code,
    name_of,
    named_items,
    names_code,
)

RewardFn = Callable[..., object]
"""Of a completion, the row's answer and its question; or of lists, as in TRL."""
NOT_A_NUMBER = "NaN, infinite or not a number"
_LARGEST = 1e30
_SUPPLIED = (*BATCHED, "trainer_state", "log_metric", "log_extra")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Response:
    """All that came after a row's prompt."""

    row: Row
    text: str
    """Of the last turn."""
    tokens: list[int]
    prompt: str | Messages
    completion: str | Messages
    """Both are messages, unless the row's prompt is text and there are no tools."""
    environment: object = None


@dataclass
class Judgement:
    """Of one response."""

    total: float | None = None
    """None if no function applies to it."""
    parts: dict[str, float] = field(default_factory=dict)
    """By function, before the weights, if there are several."""
    logged: dict[str, float] = field(default_factory=dict)
    """The numbers that the functions logged in the same call."""
    extras: dict[str, str] = field(default_factory=dict)


def as_reward(value: Any) -> float | None:
    """None unless it is a finite number."""
    try:
        reward = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return reward if abs(reward) < _LARGEST else None


class _Function:
    def __init__(self, function: RewardFn, name: str, weight: float, overlap: bool) -> None:
        self.name, self.weight, self.call = name, weight, Caller(f"The reward {name}", overlap)
        signature = signature_of(function)
        self.is_batched = is_batched(signature)
        self.function, self.may_read_columns = function, True
        if signature and self.is_batched:
            self.columns: Sequence[str] = [
                name for name in required(signature) if name not in _SUPPLIED
            ]
            takes_all = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
            self._takes = None if takes_all else signature.parameters.keys()
        else:
            self._binding = binding = Binding.of(function)
            self.columns, self.may_read_columns = (
                binding.columns,
                bool(binding.columns or binding.guessed),
            )

    def start(
        self, responses: Sequence[Response], judged: Sequence[Judgement], state: TrainerState
    ) -> Future[object]:
        if not self.is_batched:
            (response,) = responses
            values, columns = response.row.values, columns_of(response.row)
            given = response.text, values.get("answer"), values["question"]
            return self.call(lambda: self._binding(given, columns))

        def log_metric(name: str, value: float) -> None:
            for judgement in judged:
                judgement.logged[str(name)] = float(value)

        def log_extra(column: str, values: Sequence[object]) -> None:
            for judgement, value in zip(judged, values, strict=False):
                judgement.extras[str(column)] = brief(value)

        rows = [columns_of(response.row) for response in responses]
        keywords: dict[str, object] = {key: [row.get(key) for row in rows] for key in rows[0]}
        keywords |= {
            "prompts": [response.prompt for response in responses],
            "completions": [response.completion for response in responses],
            "completion_ids": [response.tokens for response in responses],
        }
        # A copy, so that a function which changes its arguments changes no row.
        keywords = copy.deepcopy(self._taken(keywords))
        more = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}
        if responses[0].environment is not None:
            more["environments"] = [response.environment for response in responses]
        return self.call(functools.partial(self.function, **keywords, **self._taken(more)))

    def _taken(self, keywords: Mapping[str, object]) -> dict[str, object]:
        fixed = getattr(self.function, "keywords", {})
        return {
            key: value
            for key, value in keywords.items()
            if key not in fixed and (self._takes is None or key in self._takes)
        }

    def values(
        self, call: Future[object], responses: Sequence[Response], is_alone: bool
    ) -> list[float | None]:
        """None where it does not apply. An only function of one completion always has to."""

        def failure(what: str, at: int = 0) -> UsageError:
            response, named = responses[at], f" {self.name}" * (self.is_batched or not is_alone)
            where = "a batch that begins with " * (len(responses) > 1 and not at)
            return UsageError(
                f"The reward function{named} {what} on {where}{response.row.where}, for the "
                f"question {brief(response.row.values['question'])} and the completion "
                f"{brief(response.text)}."
            )

        try:
            found = call.result()
        except Exception as error:
            has_answer = self.is_batched or "answer" in responses[0].row.values
            remark = "" if has_answer else ", with no `answer` column"
            if isinstance(error, KeyError) and error.args and str(error.args[0]) in BATCHED:
                remark = ", since it gets lists only if it names a parameter `completions`"
            raise failure(describe_error(error, remark)) from error
        if self.is_batched:
            found = found.tolist() if hasattr(found, "tolist") else found
            if not isinstance(found, list | tuple) or len(found) != len(responses):
                gave = f"{len(found)} rewards" if isinstance(found, list | tuple) else brief(found)
                raise failure(f"returned {gave} in place of a list of {len(responses)}")
        values = cast(Sequence[object], found) if self.is_batched else [found]
        for at, value in enumerate(values):
            is_nan = (
                self.is_batched and isinstance(value, numbers.Real) and value != value
            )  # as in TRL
            is_absent = is_nan or (value is None and (self.is_batched or not is_alone))
            if as_reward(value) is None and not is_absent:
                raise failure(f"returned {brief(value)} ({NOT_A_NUMBER})", at)
        return list(map(as_reward, values))


def columns_of(row: Row) -> dict[str, object]:
    """What a function may ask for by name."""
    every = cast(Mapping[str, object], row.values.get(EVERY_COLUMN, {}))
    answer = {"answer": row.values["answer"]} if "answer" in row.values else {}
    return {k: v for k, v in {**every, **answer}.items() if k not in ("prompt", "completion")}


class Rewards:
    """A weighted sum of functions and reward models, each given as itself or by its name.

    Naming a function runs its file, unless that is among `files`.
    """

    def __init__(
        self,
        given: object,
        weights: object = None,
        *,
        own: Sequence[RewardFn] = (),
        overlap: bool = True,
        device: torch.device = _CPU,
        files: dict[Path, str] | None = None,
    ) -> None:
        """`own` are added with a weight of 1."""
        files = {} if files is None else files
        items = [] if given is None else named_items(given)
        if not items and not own:
            raise UsageError(f"A reward is needed: {FORM}, as reward=... or --reward FILE.py:NAME.")
        listed = [1.0] * len(items) if weights is None else named_items(weights)
        if len(listed) != len(items):
            raise UsageError(f"There are {len(items)} rewards, but {len(listed)} reward_weights.")
        factors = [number("A reward's weight", weight) for weight in listed] + [1.0] * len(own)
        self.functions, counts = list[_Function](), collections.Counter[str]()
        for item, weight in zip([*items, *own], factors, strict=True):
            function = _loaded(item, device, files)
            counts[name := name_of(function).strip("<>")] += 1
            name += f"_{counts[name]}" * (counts[name] > 1)
            self.functions.append(_Function(function, name, weight, overlap))
        self.step, self.max_steps = 1, 1
        """Batches so far and in all, for `trainer_state`. Whatever serves the batches sets them."""

    @property
    def take_lists(self) -> bool:
        return any(function.is_batched for function in self.functions)

    @property
    def need_columns(self) -> bool:
        """Whether any surely takes more of a row than its question and answer."""
        return self.take_lists or any(function.columns for function in self.functions)

    @property
    def read_columns(self) -> bool:
        """Whether any may."""
        return any(function.may_read_columns for function in self.functions)

    def check_columns(self, row: Row, more: Sequence[str] = ()) -> None:
        names = [*columns_of(row), *more]
        for function in self.functions:
            if absent := [name for name in function.columns if name not in names]:
                raise UsageError(
                    f"It is not clear what `{absent[0]}` of the reward {function.name} should get: "
                    f"the data has no such column, only {', '.join(map(str, names)) or 'a prompt'}."
                )

    def judging(self, rows: Sequence[Row], trains: bool) -> "Judging":
        """Of one response to each row. Scores are always as at the end of the run."""
        step = min(self.step, self.max_steps) if trains else self.max_steps
        return Judging(
            self.functions, rows, TrainerState(global_step=step, max_steps=self.max_steps)
        )


def _loaded(item: object, device: torch.device, files: dict[Path, str]) -> RewardFn:
    if isinstance(item, str) and names_code(item):
        item = import_code(item, "reward", files)
    elif isinstance(item, str):
        return RewardModel(item, device)
    if isinstance(item, torch.nn.Module) and hasattr(item, "name_or_path"):
        return RewardModel(item, device)
    if not callable(item):
        raise UsageError(f"The reward must be {FORM} that returns a number, not {item!r}.")
    return item


class Judging:
    """Calls the functions as responses end, so that generation goes on meanwhile.

    A function of lists gets whole groups, and since a call may be slow whatever its size, at most
    two calls: when half of the groups have ended, and for the rest.
    """

    def __init__(
        self, functions: Sequence[_Function], rows: Sequence[Row], state: TrainerState
    ) -> None:
        self._functions, self._state = functions, state
        runs = itertools.groupby(range(len(rows)), rows.__getitem__)
        self._groups = [list(run) for _, run in runs]  # that the functions of lists have yet to get
        self._due = -(-len(self._groups) // 2)
        self._left = {function: list(range(len(rows))) for function in functions}
        self._responses: dict[int, Response] = {}
        self._judged = [Judgement() for _ in rows]
        self._calls: list[tuple[_Function, list[int], Future[object]]] = []

    def add(self, responses: Mapping[int, Response]) -> None:
        """By their rows' places."""
        self._responses.update(responses)
        ended = [group for group in self._groups if all(i in self._responses for i in group)]
        if ended and len(ended) >= self._due:
            self._groups = [group for group in self._groups if group not in ended]
            self._due, places = len(self._groups), list(itertools.chain(*ended))
        else:
            places = []
        for function in self._functions:
            for batch in [places] if function.is_batched else self._singles(function):
                if batch:
                    given = [self._responses[i] for i in batch], [self._judged[i] for i in batch]
                    self._calls.append((function, batch, function.start(*given, self._state)))

    def _singles(self, function: _Function) -> Iterator[list[int]]:
        """In the rows' order, unless time is gained by not waiting for it."""
        left = self._left[function]
        for place in list(left):
            if place in self._responses:
                left.remove(place)
                yield [place]
            elif not function.call.overlaps:
                return

    def results(self) -> list[Judgement]:
        """In the order of the functions and the rows, whatever order the calls had."""
        is_alone = len(self._functions) == 1
        calls = sorted(self._calls, key=lambda call: (self._functions.index(call[0]), call[1]))
        for function, batch, call in calls:
            values = function.values(call, [self._responses[i] for i in batch], is_alone)
            for judgement, value in zip(map(self._judged.__getitem__, batch), values, strict=True):
                if value is not None:
                    judgement.parts |= {} if is_alone else {function.name: value}
                    judgement.total = (judgement.total or 0.0) + function.weight * value
        return self._judged
