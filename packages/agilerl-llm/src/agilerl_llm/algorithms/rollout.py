"""Rollouts: episodes run side by side, a turn at a time, for one member or for several."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.batch import Sample, Tokens
from agilerl_llm.data.loaders import DataLoader, Episode
from agilerl_llm.data.rows import Row
from agilerl_llm.model.generation import Completion, GenerationRequest, Generator
from agilerl_llm.model.trie import padded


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

    @property
    def prompt(self) -> Tokens:
        """For the next turn."""
        return self.tokens[max(self.restarts, default=0) :]

    @property
    def sample(self) -> Sample:
        return Sample(self.tokens, np.array(self.scored, np.int64), tuple(self.restarts))

    def step(self, episode: Episode, completion: Completion, max_length: int | None) -> bool:
        """Add a turn. Returns whether another follows."""
        self.scored += range(len(self.tokens), len(self.tokens) + len(completion.tokens))
        self.tokens = np.concatenate([self.tokens, completion.tokens])
        self.logprobs += completion.logprobs.tolist()
        reward, following = episode.step(completion.tokens)
        self.rewards.append(reward)
        self.transcript = episode.transcript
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
    return [ranks.joined(local) for _, group in groups for local in _run(list(group), env, ranks)]


def _run(
    requests: Sequence[RolloutRequest], env: DataLoader, ranks: Ranks
) -> list[list[Trajectory]]:
    generator = requests[0].sampler.generator
    with contextlib.ExitStack() as stack:
        live = [_reset(request, env, ranks, stack) for request in requests]
        results = [[trajectory for _, trajectory in running] for running in live]
        stack.enter_context(generator.ready())
        for turn in itertools.count():
            if not any(ranks.each(any(live))):
                break
            prompts = [
                request.sampler.request(
                    [trajectory.prompt for _, trajectory in running],
                    request.seeds and [trajectory.seed + turn for _, trajectory in running],
                )
                for request, running in zip(requests, live, strict=True)
            ]
            generated = generator.generate(prompts)
            for request, running, completions in zip(requests, live, generated, strict=True):
                running[:] = [
                    (episode, trajectory)
                    for (episode, trajectory), completion in zip(running, completions, strict=True)
                    if trajectory.step(episode, completion, request.sampler.max_length)
                ]
    if any(trajectory.out_of_context for trajectory in itertools.chain(*results)):
        env.format.warn_once(
            "An episode was cut short, since it filled the model's context. Raise max_model_len, "
            "or lower max_output_tokens."
        )
    return results


def _reset(
    request: RolloutRequest, env: DataLoader, ranks: Ranks, stack: contextlib.ExitStack
) -> list[tuple[Episode, Trajectory]]:
    """Start this process's episodes. `stack` ends them."""
    started = []
    for i in range(len(request.rows))[ranks.span(len(request.rows))]:
        episode = stack.enter_context(env.episode(request.rows[i]))
        request.sampler.check(episode.prompt, f"The prompt of {request.rows[i].where}")
        seed = request.seeds[i] if request.seeds else 0
        trajectory = Trajectory(episode.prompt.astype(np.int64), seed, episode.prompt_text)
        started.append((episode, trajectory))
    return started
