"""The half of a reinforcement learner that gathers experience."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter, UsageError
from agilerl.protocols import State
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.algorithms.play import Episode, Player, play
from agilerl_llm.algorithms.tensors import as_tensors, prompt_tokens
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.gyms import ReasoningGym
from agilerl_llm.data.rows import Row
from agilerl_llm.model.sampling import Sampling
from agilerl_llm.model.scoring import Sample

_SHOWN_CHARACTERS = 2000
Experiences = tuple[list[Tensor], list[Tensor], Tensor]


class SamplingAlgorithm(LLMAlgorithm):
    _gyms, _samples_to_learn = (ReasoningGym, MultiTurnGym), True
    _sampled: State | None = None
    """Of the last sampling: `temperature`, a `signature` of the weights, `logprobs` by key, and
    whether it was by `vllm`.
    """

    group_size = Hyperparameter(1, "Completions for each prompt.", low=1, high=4096)
    temperature = Hyperparameter(
        1.0, "Of sampling, and of the policy in the loss.", above=0, search=RLParameter(0.6, 1.2)
    )
    top_p = Hyperparameter(1.0, "Sample among the likeliest that add up to this.", above=0, high=1)
    top_k = Hyperparameter(0, "Sample among this many. 0 is all.", low=0)
    min_p = Hyperparameter(
        0.0, "Leave out tokens this much less likely than the best.", low=0, high=1
    )
    repetition_penalty = Hyperparameter(
        1.0, "Above 1, tokens already seen are less likely.", above=0
    )
    min_output_tokens = Hyperparameter(0, "The end token is withheld for this long.", low=0)

    def get_action(
        self, prompts: Sequence[Mapping[str, Any]], training: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each prompt, [group, length] tokens of prompt and completion, and a mask that is one
        shorter and true where the next token is the completion's. Out of training, one greedy row.
        """
        tokens, chat, end, context = prompt_tokens(prompts, self._ranks)
        training = training and self.training
        for prompt in [prompts] if isinstance(prompts, Mapping) else prompts[:1]:
            self._note_format(prompt, training)
        voice = self._voice(chat or end, context)
        self._check_prompts(voice, tokens)
        count, seeds = self.group_size if training else 1, None
        tokens = [prompt for prompt in tokens for _ in range(count)]
        if training:  # every process draws them all, so that the generators stay alike
            counts = self._ranks.each(len(tokens))
            seeds = self._draw_seeds(sum(counts))[sum(counts[: self._ranks.index]) :][: len(tokens)]
        completions = self._generate(voice, tokens, seeds)
        samples = [Sample.after(p, c.tokens) for p, c in zip(tokens, completions, strict=True)]
        if training:
            logprobs = (completion.logprobs for completion in completions)
            self._remember(self._ranks.joined(zip(samples, logprobs, strict=True)))
        return self._as_tensors(samples, count, end)

    def play(self, env: Gym) -> Experiences:
        """Play the gym's next batch, a group for each row, and return what `learn` takes. Masks are
        true only for the agent's own tokens, and rewards are [prompts, group, most turns].
        """
        self._check_gym(env)
        if self.training:
            self._adopt(env._chat)
        (episodes,) = self._lessons([self], env, [env._deal(self._ranks)])
        env._dealt = None
        return self._experiences(episodes)

    @classmethod
    def _lessons(cls, agents: Sequence[Any], gym: Gym, rows: Sequence[Sequence[Row]]) -> list[Any]:
        players = []
        for agent, own in zip(agents, rows, strict=True):
            each = [row for row in own for _ in range(agent.group_size)]
            seeds = agent._draw_seeds(len(each)) if agent.training else None
            players.append(Player(agent._voice_in(gym), each, seeds))
        return play(players, gym, agents[0]._ranks)

    def _practise(self, lesson: Sequence[Episode]) -> dict[str, Any]:
        metrics: dict[str, Any] = self.learn(self._experiences(lesson))
        self._sampled, returns = None, np.array([sum(episode.rewards) for episode in lesson])
        if (turns := np.mean([len(episode.rewards) for episode in lesson])) > 1:
            metrics["turns"] = float(turns)
        if full := np.mean([episode.out_of_context for episode in lesson]):
            metrics["out_of_context"] = float(full)
        start = len(lesson) - self.group_size if self.group_size > 1 else 0
        extremes = {start + int(pick(returns[start:])) for pick in (np.argmax, np.argmin)}
        shown = [
            {
                "prompt": lesson[i].opening[-_SHOWN_CHARACTERS:],
                "completion": lesson[i].transcript[:_SHOWN_CHARACTERS],
                "reward": float(returns[i]),
            }
            for i in sorted(extremes)
        ]
        return metrics | {"samples": shown, "rewards": returns}

    def _experiences(self, episodes: Sequence[Episode]) -> Experiences:
        """This process's groups."""
        samples, size = [episode.sample for episode in episodes], self.group_size
        self._remember(
            [(s, episode.logprobs) for s, episode in zip(samples, episodes, strict=True)]
        )
        rewards = np.zeros((len(episodes), max(len(episode.rewards) for episode in episodes)))
        for row, episode in zip(rewards, episodes, strict=True):
            row[: len(episode.rewards)] = episode.rewards
        own = self._ranks.span(len(episodes) // size)
        ids, masks = self._as_tensors(samples, size, None)
        return ids[own], masks[own], torch.from_numpy(rewards).unflatten(0, (-1, size))[own]

    def _as_tensors(
        self, samples: Sequence[Sample], size: int, end: int | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        groups = [samples[start : start + size] for start in range(0, len(samples), size)]
        pad = end if self.pad_token_id is None else self.pad_token_id
        return as_tensors(groups, pad, self.device)

    def _draw_seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**62, size=count).tolist()

    def _remember(self, drawn: Sequence[tuple[Sample, Any]]) -> None:
        self._sampled = {
            "temperature": self.temperature,
            "signature": self._adapter.lora.signature(),
            "logprobs": {s.key: torch.tensor(logp, dtype=torch.float32) for s, logp in drawn},
            "vllm": self.use_vllm,
        }

    def state_dict(self) -> State:
        return super().state_dict() | {"sampled": self._sampled}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._sampled = state["sampled"]

    def _sampling(self, end_tokens: set[int]) -> Sampling:
        if self.min_output_tokens > self._output_limit():
            raise UsageError("min_output_tokens is above max_output_tokens.")
        filters = self.top_k, self.top_p, self.min_p, self.repetition_penalty
        return Sampling(end_tokens, self.temperature, *filters, self.min_output_tokens)

    def _rows_per_step(self) -> int:
        return max(1, self.batch_size // self.group_size)
