"""The interfaces between the generation loop and what it runs.

One generation is: propose, train, evaluate, record, checkpoint. A `Strategy` proposes the members.
What a step, an episode or a score is belongs to the `Population`:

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

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, runtime_checkable

if TYPE_CHECKING:
    import os

    from numpy.random import Generator
    from torch import nn

    from agilerl.runs.journal import JournalRow

__all__ = [
    "DRAW_MUTATION",
    "Algorithm",
    "Budget",
    "Capabilities",
    "ChampionRecord",
    "Divisible",
    "Explains",
    "GenerationRecord",
    "Initializer",
    "Lead",
    "MemberRecord",
    "Mutation",
    "MutationSettings",
    "Piece",
    "Population",
    "Proposal",
    "Purpose",
    "Range",
    "Ranking",
    "Reporter",
    "Score",
    "Selection",
    "Setup",
    "Share",
    "StartsAlone",
    "State",
    "Strategy",
    "UnequalShares",
    "parts_of",
]

State = dict[str, Any]
"""Nested dicts and lists of JSON values, tensors and arrays: all that a checkpoint can hold."""
Metrics = Mapping[str, object]
"""What one member reports of a generation's training, such as its losses."""


@dataclass(frozen=True)
class Piece:
    """A part of a population's state that is built lazily, and is read back as what `make` gave.

    A piece with a `name` never changes, so a run writes it once for all its checkpoints.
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
    """The mean, with the mean of each named part."""
    columns: dict[str, list[float]] = {}
    for score in scores:
        for name, value in parts_of(score).items():
            columns.setdefault(name, []).append(value)
    mean = sum(scores) / len(scores)
    return Score(mean, {k: sum(v) / len(v) for k, v in columns.items()}) if columns else mean


def parts_of(score: float) -> Mapping[str, float]:
    """The named parts of a `Score`. A plain number has none."""
    return score.parts if isinstance(score, Score) else {}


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

    def hyperparameters(self) -> dict[str, Any]:
        """Their present values, by name."""

    def search_space(self) -> dict[str, Range]:
        """The hyperparameters that may evolve."""

    def networks(self) -> dict[str, nn.Module]:
        """The trained networks. Targets and optimiser state follow their mutations."""

    def is_finite(self) -> bool:
        """False once training has diverged."""

    def clone(self, index: int | None = None) -> Self:
        """A copy that shares nothing. Under a new index, it draws other random numbers."""

    def state_dict(self) -> State:
        """A copy of everything that a clone or a resumed run needs."""

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` gave."""

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write its state, for `agilerl.load`."""


@runtime_checkable
class FollowsBudget(Protocol):
    """A member with schedules."""

    progress: float
    """While a generation trains, the share of the run's steps spent halfway through it."""

    def annealed(self) -> Mapping[str, float]:
        """The hyperparameters that `progress` changes, as it leaves them."""


@dataclass(frozen=True)
class Setup:
    """What a run asks of a new population."""

    algorithm: type[Any]
    task: Any
    """What the task loader returned. It may declare any of `TaskTraits`."""
    agent_options: Mapping[str, Any]
    """Keywords for each member's constructor."""
    size: int
    seed: int
    manifest: Mapping[str, Any]
    """The whole configuration, by section."""
    dataset: Any = None
    """What the user gave to learn from instead of the task: a name, a path or an object."""
    usual_population: Any = None
    """The algorithm's own population class, for a `TaskEntry`'s population to wrap."""
    share: float = 1.0
    """The fraction of the run's members, and so of `num_envs`, that this population trains. It is
    below 1 on a worker, and 0 in the process that only directs workers.
    """
    defaults: frozenset[str] = frozenset()
    """What the user left out, so that `resolved` may choose it: any of `steps`, `evo_steps` and
    the hyperparameters' names. It has `recipe` if the algorithm's may fill them in, and `ranges`
    unless the user has listed all that are searched.
    """
    pooled: bool = False
    """Whether each member is to learn from all the members' steps, as much as one agent would from
    so many. A population that does so declares `pools_experience`.
    """
    eval_task: object = None
    """What the task loader returned for `environment.eval_task`."""
    places: int | None = None
    """If the strategy starts alone, the most members that it may have. To lower that, `resolved`
    gives `training.pop_size`.
    """
    is_resumed: bool = False
    """Whether the run has begun before, so that what `resolved` chose then has to stand."""


class Trainable(Protocol):
    """The part of a `Population` that the loop uses."""

    members: list[Any]
    """The loop replaces this list between generations."""
    steps: int
    evaluation_steps: int
    updates: int

    def resolved(self) -> dict[str, dict[str, Any]]:
        """Manifest entries, by section, that fix whatever `create` chose or located."""

    def train(self, steps: int) -> Sequence[Metrics]:
        """Train for up to `steps` steps over all the members, and return each one's metrics."""

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """Each agent's scores. All play the same episodes, which depend on `purpose` and `key`."""

    def state_dict(self) -> State:
        """Everything but the members, which the loop saves itself."""

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` gave."""

    def close(self) -> None:
        """Release its environments and whatever else it has opened."""


class Population(Trainable, Protocol):
    """Members, with what they share and the means to train and score them.

    It may also declare any of `Capabilities`, and implement `UnequalShares` or `Divisible`.
    """

    @classmethod
    def create(cls, setup: Setup) -> Self:
        """Build identical members but for their seeds. Bad input is refused here."""

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        """Score one agent outside any run, on episodes of at most `limit` steps."""


@dataclass(frozen=True)
class OptionalAttributes:
    """Attributes that a plugin's object may declare, each with its default."""

    @classmethod
    def of(cls, source: object) -> Self:
        """Their present values on `source`."""
        return cls(**{f.name: getattr(source, f.name, f.default) for f in fields(cls)})


@dataclass(frozen=True)
class Capabilities(OptionalAttributes):
    """What a population may declare. The values may change as it trains."""

    fixed_episodes: bool = False
    """It scores on held-out data. Its episodes depend on their purpose alone and may be fewer than
    were asked for, and the fittest member ever is champion.
    """
    drifting_scores: bool = False
    """Its episodes change as it trains, so its champion is scored anew in each generation."""
    measure: str = ""
    """What a score is, in words, unless it is simply a return."""
    forget_experience: Callable[[], None] | None = None
    """A method that empties its replay. A resumed run calls it if the task has changed."""
    pools_experience: bool = False
    """It heeds `Setup.pooled`, so a further member costs time but takes nothing from the others."""
    steps_are_updates: bool = False
    """It learns from a dataset, so its steps are no measure of what evaluation may cost."""
    caveat: str = ""
    """If its scores are estimates: how far to trust the last final score, in a few sentences."""
    heeds: Collection[str] = ()
    """Which of `OPTIONAL_SETTINGS` take effect in it. A run refuses the others."""
    is_mid_episode: bool = False
    """Evaluating now would cut training episodes before any has had room to end."""
    faults: int = 0
    """How often its simulator has crashed or hung."""
    is_sharded: bool = False
    """Its members' states hold a `Shard`, so every process takes part in saving one."""
    assemble: Callable[[Algorithm, float], Algorithm] | None = None
    """A method that returns a run's last champion, or a better agent that it has made from that and
    others. It is also told the steps that one score costs.
    """


OPTIONAL_SETTINGS = (
    *("training.fitness", "training.start_from", "training.hindsight", "training.held_out"),
    *("environment.eval_task", "environment.instances", "environment.seeded"),
    *("environment.timeout", "environment.max_fault_rate", "environment.actions"),
)


@dataclass(frozen=True)
class TaskTraits(OptionalAttributes):
    """What a loaded task may declare."""

    measure: str = ""
    """As in `Capabilities`, which take precedence."""
    episodes: int = 100
    """The default number of episodes for a final score."""


@dataclass(frozen=True)
class Share:
    """One member's part of a generation, as weights relative to the other members'."""

    steps: float = 1.0
    updates: float = 1.0


@runtime_checkable
class UnequalShares(Protocol):
    """A population that can train some members more than others."""

    def train_shares(self, steps: int, shares: Sequence[Share]) -> Sequence[Metrics]:
        """Like `train`, with a share for each member. Both weights are scaled to a mean of 1.

        A member takes `share.steps` times the steps, and `share.updates` times the updates, that
        `train` would give it. Either may be 0. Shares that cannot be honoured are a `UsageError`.
        """


@runtime_checkable
class Divisible(Protocol):
    """A population that can pool its experience with those on a run's other workers.

    One without it also trains on workers, but then only members pass between them.
    """

    @property
    def shared(self) -> Sequence[str]:
        """The dotted paths in `state_dict` that `merge` makes the same on all workers."""

    def branch(self, key: Sequence[int]) -> None:
        """Drop open episodes and whatever else is not shared, so that the state fits a population
        of any size. Training then draws numbers that depend on `key`.
        """

    def news(self) -> State:
        """The delta: what has been gained since the last `merge`, which is called next."""

    def merge(self, news: Sequence[State]) -> None:
        """Apply every worker's delta, this one's too. Only members and shared state change."""


@dataclass(frozen=True)
class MutationSettings:
    """What users can say about how mutations act."""

    new_layer: float = 0.2
    """The fraction of architecture mutations that change depth."""
    mutation_sd: float = 0.1
    """Weight noise, relative to the spread of each weight matrix."""
    activations: Sequence[str] = ("ReLU", "ELU", "GELU")
    hyperparameter_share: float = 0.0
    """The chance that each hyperparameter moves along with the one that is drawn."""
    redraw: float = 0.0
    """The chance that a mutated value is drawn anew from its whole range, rather than scaled."""


class Mutation(Protocol):
    """Changes one member in place."""

    def __call__(
        self, agent: Algorithm, rng: Generator, settings: MutationSettings
    ) -> Mapping[str, object] | None:
        """Return a JSON record of what changed, or None if nothing could."""


@dataclass(frozen=True)
class Lead:
    """By how much one agent outscored another on the same episodes."""

    mean: float
    margin: float
    """Half the width of its 90% confidence interval."""
    episodes: int


@dataclass(frozen=True)
class MemberRecord:
    """One member in one generation, as the journal has it."""

    index: int
    parent: int | None
    """The index of the previous generation's member that it continues or was copied from."""
    mutation: Mapping[str, object] | None
    """The record of what changed just before this generation."""
    share: Share
    fitness: float
    """Minus infinity if it diverged."""
    parts: Mapping[str, float]
    metrics: Metrics
    hyperparameters: Mapping[str, object]
    parameters: int
    architecture: Mapping[str, Mapping[str, Sequence[int]]]
    """For each network, the shape of each weight matrix."""
    evaluated: bool = True
    """Otherwise its fitness is carried over from an earlier generation."""
    lead: Lead | None = None
    """Over the generation's first member, if they raced."""


@dataclass(frozen=True)
class ChampionRecord:
    """The best agent so far, as the journal has it."""

    index: int
    generation: int
    """The one in which it was copied from the member with that index."""
    score: float
    episodes: int


@dataclass(frozen=True)
class GenerationRecord:
    """A finished generation. It omits the journal's seconds, which a resume cannot reproduce."""

    generation: int
    """Counted from 1."""
    steps: int
    """The run's total so far, like `evaluation_steps` and `updates`."""
    evaluation_steps: int
    updates: int
    champion: ChampionRecord | None
    members: Sequence[MemberRecord]


Ranking = Literal["optional", "usual", "race"]
"""How closely a strategy needs a generation scored. With "optional", only as often as a small
allowance of steps pays for. In a "race", each member plays the first one's episodes until it is
clearly ahead or behind, or a larger allowance is spent, and gets a `lead`.
"""

DRAW_MUTATION = "draw"
"""As a proposal's `mutation`: draw one by the run's `mutation.probabilities`."""


@dataclass(frozen=True)
class Proposal:
    """One member of the next generation.

    The first proposal that names a parent continues that member, under its index. Each further one
    is a copy with a new index. Members that no proposal names are dropped.
    """

    parent: int | None = None
    """A position in `members`."""
    _: KW_ONLY
    agent: Algorithm | None = None
    """Instead of a parent: an agent that the strategy has built, with its index and lineage."""
    mutation: str | Mutation | None = None
    """A registered name such as "arch_mut", `DRAW_MUTATION`, or a function."""
    hyperparameters: Mapping[str, object] = field(default_factory=dict)
    """Values that are set after any mutation."""
    share: Share = Share()
    ranking: Ranking = "usual"
    """The generation gets the closest that any proposal asks for."""


@runtime_checkable
class Strategy(Protocol):
    """Decides the next generation. If it depends only on its arguments, a run resumes exactly."""

    def propose(
        self, history: Sequence[GenerationRecord], members: Sequence[Algorithm], rng: Generator
    ) -> Sequence[Proposal]:
        """`history[-1]` describes `members`, in the same order.

        A generation may have fewer members than the first, and then takes fewer steps.
        """


@runtime_checkable
class Initializer(Protocol):
    """A strategy that also sets up the first generation, in place of the usual random spread."""

    def initialize(self, members: Sequence[Algorithm], rng: Generator) -> None:
        """Change the new members in place. They start out identical but for their seeds."""


@dataclass(frozen=True)
class Budget:
    """What a run lets a strategy spend and change."""

    steps: int
    generation_steps: int
    places: int
    """The most members in a generation."""
    pooled: bool
    """Whether each member learns from all the members' steps."""
    mutations: Sequence[str]
    """The names of those that have a probability above 0."""
    try_first: Sequence[str] = ()
    """Hyperparameters whose first values the user doubts."""
    fitness_is_return: bool = True
    """Whether fitness is on the scale of the training episodes' returns."""


@runtime_checkable
class StartsAlone(Protocol):
    """A strategy whose run begins just as a single agent's does, with wide search ranges.

    Every generation has the same steps, however many members share them. The first one's ranking
    is optional.
    """

    def begin(self, budget: Budget, untrained: Callable[[int], Algorithm]) -> None:
        """Called before any proposal, also in a resumed run, and again if the budget changes.

        `untrained(index)` gives a copy of the first member as it was before any training.
        """


@runtime_checkable
class Explains(Protocol):
    """A strategy that can tell whether it has helped."""

    def verdict(self, history: Sequence[GenerationRecord]) -> str:
        """One sentence, with the evidence."""


@runtime_checkable
class Selection(Protocol):
    """The simplest kind of strategy: it only chooses parents.

    A run stores what it remembers: its `state_dict()`, which `load_state_dict` takes back, or
    without those methods its plain attributes.
    """

    def parents(self, members: Sequence[Algorithm], rng: Generator) -> list[int]:
        """One position in `members` for each member of the next generation.

        A member goes on unchanged for its first mention; each further one is a mutated copy. A
        generation may have fewer members than the first, and then takes fewer steps.
        """


class Reporter(Protocol):
    """Follows a run through the rows of its journal."""

    def record(self, event: JournalRow) -> None:
        """Called with each row, as it is written."""

    def close(self) -> None:
        """Called when the run ends, also by an error."""
