"""Finds where a plugin's results come from something other than the seed."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from agilerl.envs.randomness import own_randomness
from agilerl.protocols import State
from agilerl.testing.harness import (
    FEW_STEPS,
    TrainKeywords,
    difference,
    network_objects,
    parsed,
    require,
    require_equal,
    train_keywords,
    weights_of,
)
from agilerl.testing.snapshots import as_data, generator_state
from agilerl.training.building import make_population

UNSEEDED = "an unseeded generator, such as `np.random.default_rng()`"
_DRAWING = ("explore", "acting_noise", "draw_noise", "targets")
"""The methods in which an algorithm may need random numbers while it trains."""


def check_seeds(algorithm: str, **options: object) -> None:
    """The seed alone decides its first weights, its exploration and its updates."""
    keywords = train_keywords(algorithm, options, population=1)
    first, again = (_trial(algorithm, keywords, key, FEW_STEPS) for key in (0, 1))
    drawn = [name for call in first.calls if call.method == "__init__" for name in call.drawn]
    cause = f"Its constructor draws from {_source(drawn)}. Draw from `self.rng`."
    require_equal(first.start, again.start, "With one seed, a new agent's state", cause)
    for call in (call for call in first.calls if call.method != "__init__"):
        require_no_draws(call)
    for a, b in zip(first.calls, again.calls, strict=False):
        if difference(a.arguments, b.arguments) is not None:
            break  # so the fault lies before this call
        require(
            difference(a.result, b.result) is None,
            f"With one seed, `{a.method}` gives different results for the same arguments. It uses "
            f"{UNSEEDED}, or something that outlives the agent.",
        )
    cause = "A loss or a network draws from `np.random`, `random` or an unseeded generator."
    require_equal(first.end, again.end, "With one seed, the trained agent's state", cause)

    other = _trial(algorithm, keywords | {"seed": keywords["seed"] + 1}, 0, steps=0)
    for name, state in first.generators.items():
        differs = difference(state, other.generators[name]) is not None
        require(differs, f"It ignores its seed: its generator `{name}` is the same for another.")
    if not network_objects(keywords).keys() - {"encoder_cls"}:
        for name, weights in first.weights.items():
            require_other_weights(weights, other.weights[name], f"its {name}")


def require_other_weights(weights: torch.Tensor, others: torch.Tensor, whose: str) -> None:
    """They come from two seeds. Zeros and ones need none."""
    require(
        len(weights.unique()) <= 2 or not torch.equal(weights, others),
        f"It ignores its seed: {whose} starts with the same weights for another.",
    )


class Call(NamedTuple):
    method: str
    arguments: object
    result: object
    drawn: list[str]
    """The global generators that it used."""


class _Trial(NamedTuple):
    start: State
    weights: dict[str, torch.Tensor]
    generators: dict[str, object]
    calls: list[Call]
    end: State


def _trial(algorithm: str, keywords: TrainKeywords, key: int, steps: int) -> _Trial:
    """Unlike a run, this seeds the global generators by `key`, and not by the agent's seed."""
    config = parsed(algorithm, keywords)
    with own_randomness([key]), recording(config.algorithm, "__init__", *_DRAWING) as calls:
        population, _ = make_population(config)
        with contextlib.closing(population):
            agent = population.members[0]
            start, weights = agent.state_dict(), weights_of(agent)
            states = {name: generator_state(value) for name, value in vars(agent).items()}
            if steps:
                population.train(steps)
            generators = {name: state for name, state in states.items() if state is not None}
            return _Trial(start, weights, generators, calls, agent.state_dict())


@contextlib.contextmanager
def recording(kind: type, *methods: str) -> Iterator[list[Call]]:
    """Yields a list that gains each call of those among the methods that the class has."""
    calls: list[Call] = []

    def record(
        method: Callable[..., object], owner: object, *args: object, **more: object
    ) -> object:
        is_new = method.__name__ == "__init__"
        arguments = None if is_new else as_data([x for x in args if not _holds_agents(x)])
        with global_draws() as drawn:
            result = method(owner, *args, **more)
        calls.append(Call(method.__name__, arguments, as_data(result), drawn))
        return result

    with intercepting(kind, methods, record):
        yield calls


def _holds_agents(value: object) -> bool:
    return isinstance(value, list) and any(hasattr(entry, "algo") for entry in value)


@contextlib.contextmanager
def intercepting(
    kind: type, methods: tuple[str, ...], handle: Callable[..., object]
) -> Iterator[None]:
    """Within this, `handle(method, self, ...)` takes the place of each such method of the class."""

    def replaced(method: Callable[..., object]) -> Callable[..., object]:
        return functools.wraps(method)(lambda *args, **more: handle(method, *args, **more))

    with contextlib.ExitStack() as undo:
        for name in methods:
            if inspect.isfunction(method := inspect.getattr_static(kind, name, None)):
                undo.enter_context(mock.patch.object(kind, name, replaced(method)))
        yield


@contextlib.contextmanager
def global_draws() -> Iterator[list[str]]:
    """Afterwards, the list names the global generators that were used within this."""
    before, drawn = _global_states(), list[str]()
    yield drawn
    drawn += [name for name, state in _global_states().items() if state != before[name]]


def _global_states() -> dict[str, object]:
    _, *numpy_state = np.random.get_state()  # noqa: NPY002
    return {
        "random": random.getstate(),
        "np.random": [np.asarray(part).tobytes() for part in numpy_state],
        "torch": torch.get_rng_state().numpy().tobytes(),
    }


def require_no_draws(call: Call) -> None:
    require(
        not call.drawn,
        f"`{call.method}` draws from {_source(call.drawn)}. Draw from the `rng` that it is given, "
        "or else from the agent's.",
    )


def require_repeats(function: Callable[[], object], what: str, advice: str) -> None:
    """It gives the same data twice, whatever the global generators hold."""
    results = []
    for key in (0, 1):
        with own_randomness([key]), global_draws() as drawn:
            results.append(function())
    require(
        difference(*results) is None,
        f"{what} does not repeat itself from a seed. It draws from {_source(drawn)}. {advice}",
    )


def _source(drawn: list[str]) -> str:
    if drawn:
        return f"the global generator of {' and of '.join(f'`{name}`' for name in drawn)}"
    return f"{UNSEEDED}, or reads something that an earlier call has left"
