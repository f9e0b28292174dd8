"""Episodes played side by side, a turn at a time, for one member or for several."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agilerl.plugin_api import Ranks, UsageError
from agilerl_llm.data.dealing import Game, Gym
from agilerl_llm.data.rows import Row
from agilerl_llm.model.generation import Generator, Request
from agilerl_llm.model.sampling import Completion
from agilerl_llm.model.scoring import Sample


@dataclass(frozen=True)
class Voice:
    """How a member generates."""

    generator: Generator
    request: Request
    output_limit: int
    """Tokens in one turn. `context` is the limit on a whole episode."""
    context: int | None

    def ask(self, prompts: Sequence[np.ndarray], seeds: Sequence[int] | None) -> Request:
        rooms = [(self.context or 2**62) - len(prompt) for prompt in prompts]
        limits = [min(self.output_limit, room) for room in rooms]
        return replace(self.request, prompts=prompts, limits=limits, seeds=seeds)

    def check(self, prompt: np.ndarray, what: str) -> None:
        if not len(prompt):
            raise UsageError(f"{what} is empty.")
        if self.context and len(prompt) >= self.context:
            raise UsageError(f"{what} has {len(prompt)} tokens, and the limit is {self.context}.")


@dataclass(frozen=True)
class Player:
    """A member, with the row of each episode that it plays. Without `seeds` it is greedy."""

    voice: Voice
    rows: Sequence[Row]
    seeds: Sequence[int] | None = None


@dataclass(eq=False)
class Episode:
    tokens: np.ndarray
    """The prompt, then each turn exactly as it was generated, with what was said in between."""
    seed: int
    opening: str
    transcript: str = ""
    scored: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    restarts: list[int] = field(default_factory=list)
    """Where the whole prompt begins again, since the chat template rewrote earlier turns."""
    out_of_context: bool = False

    @property
    def prompt(self) -> np.ndarray:
        return self.tokens[max(self.restarts, default=0) :]

    @property
    def sample(self) -> Sample:
        return Sample(self.tokens, np.array(self.scored, np.int64), tuple(self.restarts))

    def take_turn(self, game: Game, completion: Completion, context: int | None) -> bool:
        """Whether another follows."""
        self.scored += range(len(self.tokens), len(self.tokens) + len(completion.tokens))
        self.tokens = np.concatenate([self.tokens, completion.tokens])
        self.logprobs += completion.logprobs.tolist()
        reward, bridge = game.step(completion.tokens)
        self.rewards.append(reward)
        self.transcript = game.transcript
        if bridge is None:
            return False
        length = len(bridge.tokens) + (0 if bridge.restarts else len(self.prompt))
        self.out_of_context = bool(context and length >= context)
        if not self.out_of_context:
            self.restarts += [len(self.tokens)] * bridge.restarts
            self.tokens = np.concatenate([self.tokens, bridge.tokens])
        return not self.out_of_context


def play(players: Sequence[Player], gym: Gym, ranks: Ranks) -> list[list[Episode]]:
    """Every process plays a part of the episodes, and gets them all. Members go together if their
    generator is the same object.
    """
    tables = itertools.groupby(players, lambda player: id(player.voice.generator))
    return [ranks.joined(own) for _, table in tables for own in _play(list(table), gym, ranks)]


def _play(players: Sequence[Player], gym: Gym, ranks: Ranks) -> list[list[Episode]]:
    generator = players[0].voice.generator
    with contextlib.ExitStack() as undo:
        live = [_begin(player, gym, ranks, undo) for player in players]
        episodes = [[episode for _, episode in own] for own in live]
        undo.enter_context(generator.ready())
        for turn in itertools.count():
            if not any(ranks.each(any(live))):
                break
            requests = [
                player.voice.ask(
                    [episode.prompt for _, episode in own],
                    player.seeds and [episode.seed + turn for _, episode in own],
                )
                for player, own in zip(players, live, strict=True)
            ]
            for player, own, said in zip(players, live, generator.generate(requests), strict=True):
                own[:] = [
                    (game, episode)
                    for (game, episode), completion in zip(own, said, strict=True)
                    if episode.take_turn(game, completion, player.voice.context)
                ]
    if any(episode.out_of_context for own in episodes for episode in own):
        gym._chat.tell(
            "An episode was cut short, since it filled the model's context. Raise max_model_len, "
            "or lower max_output_tokens."
        )
    return episodes


def _begin(
    player: Player, gym: Gym, ranks: Ranks, undo: contextlib.ExitStack
) -> list[tuple[Game, Episode]]:
    begun = []
    for i in range(len(player.rows))[ranks.span(len(player.rows))]:
        game = undo.enter_context(gym._game(player.rows[i]))
        player.voice.check(game.prompt, f"The prompt of {player.rows[i].where}")
        seed = player.seeds[i] if player.seeds else 0
        begun.append((game, Episode(game.prompt.astype(np.int64), seed, game.opening)))
    return begun
