"""The functions that a model may call, and objects whose methods those are."""

import asyncio
import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

from transformers.utils import get_json_schema

from agilerl.plugin_api import RunError, UsageError
from agilerl_llm.data.calls import Caller, Pending
from agilerl_llm.data.messages import Message
from agilerl_llm.data.user_code import brief, describe_error, import_code, name_of, named_items

_NO_TOOLS = ("reset", "get_reward", "close")


class _Environment(Protocol):
    """What we call of one. It need not have `get_reward`."""

    reset: Callable[..., object]
    get_reward: Callable[[], Any]


@dataclass(frozen=True)
class ToolResult:
    message: Message
    failed: bool


class Toolbox:
    """`tools` are functions or their names. `environment` is a factory in TRL's manner: each
    episode has an object from it, whose public methods are tools too.
    """

    def __init__(
        self,
        tools: object,
        environment: object = None,
        overlap: bool = True,
        files: dict[Path, str] | None = None,
    ) -> None:
        def loaded(given: object, what: str) -> Callable[..., object]:
            found = import_code(given, what, files) if isinstance(given, str) else given
            if not callable(found):
                raise UsageError(f"A {what} is a function or its name, not {brief(found)}.")
            return found

        listed = [loaded(tool, "tool") for tool in (() if tools is None else named_items(tools))]
        self._functions = {name_of(function): function for function in listed}
        self._factory = None if environment is None else loaded(environment, "factory")
        self._made: list[object] = []
        self._idle: list[object] = []
        self.has_environment, self.rewards = bool(self._factory), list[Callable[..., object]]()
        with self.environment() as first:
            listed += self._methods(first) if first is not None else []
        self.schemas = list(map(_schema, listed))
        self.properties = {
            schema["function"]["name"]: schema["function"]["parameters"]["properties"]
            for schema in self.schemas
        }
        if len(self.properties) < len(listed):
            raise UsageError(
                f"Tools need names of their own, and these are {[*map(name_of, listed)]}."
            )
        self._callers = {
            name: Caller(f"The tool {name}", overlap, one_at_a_time=name in self._functions)
            for name in (*self.properties, "reset")
        }

    def _methods(self, environment: object) -> list[Callable[..., object]]:
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        if "reset" not in names:
            raise UsageError(f"environment_factory gave {brief(environment)}, which has no reset.")
        if "get_reward" in names:
            self.rewards.append(_own_reward(cast(_Environment, environment)))
        return [getattr(environment, n) for n in names if n[0] != "_" and n not in _NO_TOOLS]

    @contextlib.contextmanager
    def environment(self) -> Iterator[object]:
        """One that no other episode has, or None. After an error it is not used again."""
        if self._factory and not self._idle:
            try:
                self._idle.append(self._factory())
            except Exception as error:
                raise UsageError(f"environment_factory {describe_error(error)}.") from error
            self._made.append(self._idle[-1])
        environment = self._idle.pop() if self._factory else None
        yield environment
        self._idle += [environment] * bool(self._factory)

    def reset(
        self, environment: object, columns: Mapping[str, object], where: str, seed: int
    ) -> Pending[str]:
        """What it adds to the prompt."""
        reset = cast(_Environment, environment).reset
        parameters = inspect.signature(reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            columns = {key: value for key, value in columns.items() if key in parameters}
        call = self._callers["reset"](functools.partial(reset, **columns), seed)

        def result() -> str:
            try:
                text = call.result()
            except Exception as error:
                raise RunError(
                    f"The environment's reset {describe_error(error)} on {where}."
                ) from error
            if not isinstance(text, str | None):
                raise UsageError(f"The environment's reset gives text or None, not {brief(text)}.")
            return text or ""

        return Pending([call], result)

    def call(
        self, calls: Sequence[Message], environment: object, seed: int
    ) -> Pending[list[ToolResult]]:
        """A failure becomes a result, from which the model may learn."""
        started: list[Future[object]] = []
        for place, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name not in self.properties:
                started.append(Future())
                started[-1].set_exception(LookupError(f"Tool {name} not found."))
                continue
            function = self._functions.get(name) or getattr(environment, name)
            if started and name not in self._functions:  # an object's calls keep their order
                started[-1].exception()
            work = functools.partial(function, **arguments)
            started.append(self._callers[name](work, seed + place))

        def result(call: Message, outcome: Future[object]) -> ToolResult:
            try:
                content, failed = str(outcome.result()), False
            except Exception as error:
                content, failed = str({"error": str(error)}), True
            message = {"role": "tool", "name": call["function"]["name"], "content": content}
            # The model can write half a character, on which tokenizers fail.
            return ToolResult(
                {k: v.encode(errors="replace").decode() for k, v in message.items()}, failed
            )

        return Pending(started, lambda: list(map(result, calls, started)))

    def close(self) -> None:
        made, self._made, self._idle = self._made, [], []
        for environment in made:
            if callable(close := getattr(environment, "close", None)):
                Caller("close")(close).result()


def _own_reward(first: _Environment) -> Callable[..., object]:
    def each(environments: Sequence[_Environment]) -> list[object]:
        return [environment.get_reward() for environment in environments]

    async def awaited(environments: Sequence[_Environment]) -> list[object]:
        return await asyncio.gather(*(environment.get_reward() for environment in environments))

    function = awaited if inspect.iscoroutinefunction(first.get_reward) else each
    function.__name__ = type(first).__name__
    return function


def _schema(function: Callable[..., object]) -> Message:
    try:
        return json.loads(json.dumps(get_json_schema(function)))
    except Exception as error:  # transformers has several kinds, with no common base
        raise UsageError(
            f"The tool {name_of(function)} needs type hints, and a docstring that describes each "
            f"parameter under `Args:`. {error}"
        ) from None
