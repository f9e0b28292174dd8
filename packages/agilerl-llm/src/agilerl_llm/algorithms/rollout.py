"""Rollouts: episodes run side by side, a turn at a time, for one member or for several."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace

import numpy as np

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.batch import Sample, Tokens
from agilerl_llm.data.calls import Pending
from agilerl_llm.data.episodes import Episode, Outcome, PromptEpisode
from agilerl_llm.data.formats import Prompt
from agilerl_llm.data.loaders import DataLoader
from agilerl_llm.data.rewards import Judgement, Response
from agilerl_llm.data.rows import Row
from agilerl_llm.data.transcript import NO_TOKENS
from agilerl_llm.model.generation import GenerationRequest, Generator
from agilerl_llm.model.sampling import Completion
from agilerl_llm.model.trie import padded

_PATIENCE = 0.5
"""The seconds for which ready episodes wait for the others. Rounding depends on what shares a
batch, so a run repeats exactly as long as no call is later than this.
"""


@dataclass(frozen=True)
class Sampler:
    """Generates with one member's adapter and settings."""

    generator: Generator
    settings: GenerationRequest
    """Without prompts."""
    max_output_tokens: int
    """In one turn."""
    max_length: int | None
    """Of a whole episode."""

    def request(self, prompts: Sequence[Tokens], seeds: Sequence[int] | None) -> GenerationRequest:
        rooms = [(self.max_length or 2**62) - len(prompt) for prompt in prompts]
        limits = [min(self.max_output_tokens, room) for room in rooms]
        return replace(self.settings, prompts=prompts, limits=limits, seeds=seeds)

    def generate(
        self, prompts: Sequence[Tokens], seeds: Sequence[int] | None = None
    ) -> list[Completion]:
        """Without `seeds`, greedily."""
        with self.generator.ready():
            return self.generator.generate([self.request(prompts, seeds)])[0]

    def converse(self, episode: PromptEpisode) -> str:
        """Greedily, to its end. Returns the last turn's text."""
        trajectory = Trajectory(episode.reset(0).result().tokens, 0, "")
        goes_on = True
        while goes_on:
            (completion,) = self.generate([trajectory.prompt])
            trajectory.add_turn(completion)
            outcome = episode.step(completion.tokens, 0).result()
            goes_on = trajectory.add_outcome(outcome, self.max_length)
        return episode.answer

    def check(self, prompt: Tokens, what: str) -> None:
        if not len(prompt):
            raise UsageError(f"{what} is empty.")
        if self.max_length and len(prompt) >= self.max_length:
            raise UsageError(
                f"{what} has {len(prompt)} tokens, and the limit is {self.max_length}."
            )


@dataclass(frozen=True)
class RolloutRequest:
    """One episode for each of `rows`. Without `seeds` they are greedy."""

    sampler: Sampler
    rows: Sequence[Row]
    seeds: Sequence[int] | None = None


@dataclass(eq=False)
class Trajectory:
    tokens: Tokens
    """The prompt, then each turn exactly as it was generated, with the observations between."""
    seed: int
    prompt_text: str
    transcript: str = ""
    scored: list[int] = field(default_factory=list)
    """The positions of the generated tokens."""
    logprobs: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    restarts: list[int] = field(default_factory=list)
    """Where the whole prompt begins again, since the chat template rewrote earlier turns."""
    out_of_context: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    """As its episode has them."""
    judgement: Judgement | None = None
    """By reward functions, whose total is in the last of `rewards`."""

    @property
    def is_scored(self) -> bool:
        return self.judgement is None or self.judgement.total is not None

    @property
    def prompt(self) -> Tokens:
        """For the next turn."""
        return self.tokens[max(self.restarts, default=0) :]

    @property
    def sample(self) -> Sample:
        return Sample(self.tokens, np.array(self.scored, np.int64), tuple(self.restarts))

    def add_turn(self, completion: Completion) -> None:
        self.scored += range(len(self.tokens), len(self.tokens) + len(completion.tokens))
        self.tokens = np.concatenate([self.tokens, completion.tokens])
        self.logprobs += completion.logprobs.tolist()

    def add_outcome(self, outcome: Outcome, max_length: int | None) -> bool:
        """Returns whether another turn follows."""
        reward, following = outcome
        self.rewards.append(reward)
        if following is None:
            return False
        length = len(following.tokens) + (0 if following.restarts else len(self.prompt))
        self.out_of_context = bool(max_length and length >= max_length)
        if not self.out_of_context:
            self.restarts += [len(self.tokens)] * following.restarts
            self.tokens = np.concatenate([self.tokens, following.tokens])
        return not self.out_of_context


def padded_rewards(trajectories: Sequence[Trajectory]) -> np.ndarray:
    """[trajectories, most turns], with zeros after an episode's end."""
    return padded([np.array(trajectory.rewards, np.float64) for trajectory in trajectories], 0)


def collect_rollouts(
    requests: Sequence[RolloutRequest], env: DataLoader, ranks: Ranks
) -> list[list[Trajectory]]:
    """Every process runs a part of the episodes, and gets them all. Requests that share a
    generator, as members share vLLM, go through it together.
    """
    groups = itertools.groupby(requests, lambda request: id(request.sampler.generator))
    played = (_Rollouts(list(group), env, ranks).run() for _, group in groups)
    return [ranks.joined(local) for by_request in played for local in by_request]


@dataclass(eq=False)
class _Play:
    """One of this process's episodes."""

    request: int
    place: int
    row: Row
    group_seed: int
    trajectory: Trajectory
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    episode: Episode = field(init=False)
    pending: Pending[Prompt] | Pending[Outcome] = field(init=False)


class _Rollouts:
    """In rounds: every episode whose next prompt is there takes a turn. A turn's environment,
    tools and rewards are called as soon as it ends, while the others are still being generated.
    """

    def __init__(self, requests: Sequence[RolloutRequest], env: DataLoader, ranks: Ranks) -> None:
        self._requests, self._env, self._ranks = requests, env, ranks
        self._plays = [list(self._plan(i, request)) for i, request in enumerate(requests)]
        self._unstarted = collections.deque(itertools.chain(*self._plays))
        self._waiting: list[_Play] = []
        self._room = env.instances or len(self._unstarted)
        self._judgings = [
            env.rewards.judging([play.row for play in plays], request.seeds is not None)
            for plays, request in zip(self._plays, requests, strict=True)
            if env.rewards
        ]

    def _plan(self, index: int, request: RolloutRequest) -> Iterator[_Play]:
        rows, seeds = request.rows, request.seeds or [0] * len(request.rows)
        firsts = dict(zip(reversed(rows), reversed(seeds), strict=True))
        for place, i in enumerate(range(len(rows))[self._ranks.span(len(rows))]):
            yield _Play(index, place, rows[i], firsts[rows[i]], Trajectory(NO_TOKENS, seeds[i], ""))

    def run(self) -> list[list[Trajectory]]:
        generator = self._requests[0].sampler.generator
        with contextlib.ExitStack() as stack:
            for play in self._unstarted:
                stack.enter_context(play.held)
            stack.enter_context(generator.ready())
            while any(self._ranks.each(any(due := self._next_round()))):
                generator.generate(
                    list(map(self._turn, self._requests, due)),
                    lambda i, ended: self._step({due[i][j]: ended[j] for j in sorted(ended)}),
                )
            for judging, plays in zip(self._judgings, self._plays, strict=False):
                for play, judgement in zip(plays, judging.results(), strict=True):
                    play.trajectory.judgement = judgement
                    play.trajectory.rewards[-1] += judgement.total or 0.0
        if any(play.trajectory.out_of_context for play in itertools.chain(*self._plays)):
            self._env.format.warn_once(
                "An episode was cut short, since it filled the model's context. Raise "
                "max_model_len, or lower max_output_tokens."
            )
        return [[play.trajectory for play in plays] for plays in self._plays]

    def _next_round(self) -> list[list[_Play]]:
        """For each request, the episodes that take a turn. None do only if all have ended."""
        due = list[_Play]()
        while not due and (self._waiting or self._unstarted):
            while self._unstarted and self._room:
                play, self._room = self._unstarted.popleft(), self._room - 1
                play.episode = play.held.enter_context(self._env.episode(play.row))
                play.pending = play.episode.reset(play.group_seed)
                self._waiting.append(play)
            while not any(play.pending.is_ready() for play in self._waiting):
                calls = (call for play in self._waiting for call in play.pending.calls)
                futures.wait([c for c in calls if not c.done()], _PATIENCE, futures.FIRST_COMPLETED)
            futures.wait([c for play in self._waiting for c in play.pending.calls], _PATIENCE)
            due = self._settle([play for play in self._waiting if play.pending.is_ready()])
        due.sort(key=lambda play: play.place)
        return [[play for play in due if play.request == i] for i in range(len(self._requests))]

    def _turn(self, request: RolloutRequest, plays: Sequence[_Play]) -> GenerationRequest:
        prompts = [play.trajectory.prompt for play in plays]
        return request.sampler.request(prompts, request.seeds and list(map(_turn_seed, plays)))

    def _step(self, turns: dict[_Play, Completion]) -> None:
        for play, completion in turns.items():
            play.trajectory.add_turn(completion)
            play.pending = play.episode.step(completion.tokens, _turn_seed(play))
            self._waiting.append(play)
        # A turn that has called nothing was the last one.
        self._settle([play for play in turns if not play.pending.calls])

    def _settle(self, ready: Sequence[_Play]) -> list[_Play]:
        """Take in what their calls gave. Returns those that go on."""
        self._waiting = [play for play in self._waiting if play not in ready]
        going, responses = [], collections.defaultdict[int, dict[int, Response]](dict)
        for play in ready:
            sampler, trajectory = self._requests[play.request].sampler, play.trajectory
            if isinstance(result := play.pending.result(), Prompt):
                sampler.check(result.tokens, f"The prompt of {play.row.where}")
                trajectory.tokens, trajectory.prompt_text = (
                    result.tokens.astype(np.int64),
                    result.text,
                )
            elif not trajectory.add_outcome(result, sampler.max_length):
                trajectory.transcript = play.episode.transcript
                trajectory.counts = dict(play.episode.counts)
                if isinstance(play.episode, PromptEpisode):  # it is held until it has been judged
                    said = trajectory.tokens[trajectory.scored[0] :]
                    responses[play.request][play.place] = play.episode.response(said)
                else:
                    play.held.close()
                    self._room += 1
                continue
            going.append(play)
        for index, ended in responses.items():
            self._judgings[index].add(ended)
        return going


def _turn_seed(play: _Play) -> int:
    return play.trajectory.seed + len(play.trajectory.rewards)
