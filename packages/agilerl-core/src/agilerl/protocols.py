"""The interfaces that the generation loop knows. It knows nothing else.

One generation is: select and mutate, train, evaluate, record, checkpoint. What a step, an episode
or a score is belongs to the `Population`:

| Population   | Members   | `train(steps)`                   | `evaluate`, one score for each |
|--------------|-----------|----------------------------------|--------------------------------|
| off-policy   | DQN, TD3  | transitions into a shared replay | episode                        |
| on-policy    | PPO       | rollouts, then epochs            | episode                        |
| offline      | CQN       | updates, from a dataset          | episode                        |
| self-play    | DQN, PPO  | moves against a league           | round of games, as a rating    |
| bandit       | NeuralUCB | pulls                            | held-out row                   |
| language     | GRPO      | dataset rows, on one base model  | held-out row                   |

The core provides the first three. A team of agents, as in MADDPG, is one member of those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, runtime_checkable

if TYPE_CHECKING:
    import os

    from numpy.random import Generator
    from torch import nn

__all__ = [
    "Algorithm",
    "Divisible",
    "Mutation",
    "MutationSettings",
    "Piece",
    "Population",
    "Purpose",
    "Range",
    "Reporter",
    "Score",
    "Selection",
    "Setup",
    "State",
]

State = dict[str, Any]
"""Nested dicts and lists of JSON values, tensors and arrays: all that a checkpoint can hold."""


@dataclass(frozen=True)
class Piece:
    """A part of a population's state that is made only if it is needed. It is read back as what
    `make` gave. One with a `name` never changes, so a run writes it once for all its checkpoints.
    """

    make: Callable[[], State]
    name: str | None = None


Purpose = Literal["select", "confirm", "score"]
"""Why members are evaluated: to rank them, to check a would-be champion, or for the final score."""


class Score(float):
    """A score with named parts, such as each agent's return. Runs report their means beside it."""

    parts: Mapping[str, float]

    def __new__(cls, value: float, parts: Mapping[str, float] | None = None) -> Self:
        score = super().__new__(cls, value)
        score.parts = parts or {}
        return score


def average(scores: Sequence[float]) -> float:
    """Their mean, which has parts if they have."""
    columns: dict[str, list[float]] = {}
    for score in scores:
        for name, value in parts_of(score).items():
            columns.setdefault(name, []).append(value)
    mean = sum(scores) / len(scores)
    return Score(mean, {k: sum(v) / len(v) for k, v in columns.items()}) if columns else mean


def parts_of(score: float) -> Mapping[str, float]:
    return getattr(score, "parts", {})


@runtime_checkable
class Range(Protocol):
    """Where one hyperparameter is searched."""

    def at(self, quantile: float) -> Any:
        """The value that lies this far, from 0 to 1, through the range."""

    def perturb(self, value: Any, rng: Generator) -> Any:
        """A neighbour of `value`, different from it unless the range is a single point."""


class Algorithm(Protocol):
    """One member of a population. Its hyperparameters read and write as attributes."""

    algo: ClassVar[str]
    index: int
    fitness: list[float]
    steps: list[int]
    rng: Generator
    mut: str | None
    """A word for the last mutation."""
    lineage: dict[str, Any]
    """`parent` and `mutation`: where this member came from, and the record of what changed."""

    @property
    def updates(self) -> int: ...

    def act(self, observation: Any) -> Any:
        """The greedy action for one observation, ready for the environment."""

    def hyperparameters(self) -> dict[str, Any]: ...

    def search_space(self) -> dict[str, Range]:
        """The hyperparameters that may evolve."""

    def networks(self) -> dict[str, nn.Module]:
        """The trained networks. Targets and optimiser state follow their mutations."""

    def is_finite(self) -> bool:
        """False once training has diverged."""

    def clone(self, index: int | None = None) -> Self: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class Setup:
    """What a run asks of a new population."""

    algorithm: type[Any]
    task: Any
    """What the task loader returned. It may have a `measure`, which says in words what scores are,
    and a number of `episodes` on which an agent is scored by default.
    """
    agent_options: Mapping[str, Any]
    """Keywords for each member's constructor."""
    size: int
    seed: int
    manifest: Mapping[str, Any]
    """The whole configuration, by section."""
    dataset: Any = None
    """What the user gave to learn from instead of the task: a name, a path or an object."""
    usual_population: Any = None
    """The algorithm's own class of population, for one that a `TaskEntry` puts around it."""
    share: float = 1.0
    """The share of the run's members that it trains, and so of `num_envs`. On a worker that is less
    than 1, and in the process that only directs workers it is 0.
    """
    defaults: frozenset[str] = frozenset()
    """Which of `steps` and `evo_steps` the user left out, so that `resolved` may choose them."""


class Population(Protocol):
    """Members, with what they share and the means to train and score them.

    One that scores on held-out data sets `fixed_episodes = True`. Its episodes depend on their
    purpose alone and may be fewer than were asked for, and the fittest member ever is champion.

    One whose episodes change as it trains sets `drifting_scores = True`. Its champion is then
    scored anew in each generation.
    """

    members: list[Any]
    """The loop replaces this list between generations."""
    steps: int
    evaluation_steps: int
    updates: int

    @classmethod
    def create(cls, setup: Setup) -> Self:
        """Build identical members but for their seeds. Bad input is refused here."""

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        """Score one agent outside any run, on episodes of at most `limit` steps."""

    def resolved(self) -> dict[str, dict[str, Any]]:
        """Manifest entries, by section, that fix whatever `create` chose or located."""

    def train(self, steps: int) -> list[dict[str, Any]]:
        """Train for up to `steps` steps over all the members, and return each one's metrics."""

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """Each agent's scores. All meet the same episodes, which depend on `purpose` and `key`."""

    def state_dict(self) -> State:
        """Everything but the members, which the loop saves itself."""

    def load_state_dict(self, state: State) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class Divisible(Protocol):
    """What lets several populations, each with some of a run's members, pool what they learn.

    A population without it also trains on workers, but nothing passes between them but members.
    """

    @property
    def shared(self) -> Sequence[str]:
        """The dotted paths in `state_dict` that `merge` makes the same in all of them."""

    def branch(self, key: Sequence[int]) -> None:
        """Drop open episodes and whatever else is not shared, so that the state fits a population
        of any size. Training then draws numbers that depend on `key`.
        """

    def news(self) -> State:
        """Hand over what has been gained since the last `merge`, which will follow."""

    def merge(self, news: Sequence[State]) -> None:
        """Take in everybody's news, its own too. It changes only the members and what is shared."""


@runtime_checkable
class Selection(Protocol):
    """Decides who goes on.

    A run stores what it remembers: its `state_dict()`, which `load_state_dict` takes back, or
    without those methods its plain attributes.
    """

    def parents(self, members: Sequence[Algorithm], rng: Generator) -> list[int]:
        """One position in `members` for each member of the next generation.

        A member goes on unchanged for its first mention; each further one is a mutated copy. A
        generation may have fewer members than the first, and then takes fewer steps.
        """


@dataclass(frozen=True)
class MutationSettings:
    """What users can say about how mutations act."""

    new_layer: float = 0.2
    """The share of architecture mutations that change depth."""
    mutation_sd: float = 0.1
    """Weight noise, relative to the spread of each weight matrix."""
    activations: Sequence[str] = ("ReLU", "ELU", "GELU")
    hyperparameter_share: float = 0.0
    """The chance that each hyperparameter moves along with the one that is drawn."""
    redraw: float = 0.0
    """The chance that one which moves is drawn anew from its whole range, rather than nudged."""


class Mutation(Protocol):
    """Changes one member in place."""

    def __call__(
        self, agent: Algorithm, rng: Generator, settings: MutationSettings
    ) -> dict[str, Any] | None:
        """Return a JSON record of what changed, or None if nothing could."""


class Reporter(Protocol):
    """Follows a run through the rows of its journal."""

    def record(self, event: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...
