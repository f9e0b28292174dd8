"""What the algorithms that learn from rewards share: rollouts, and the clipped policy step.

They differ in how they estimate each token's advantage.
"""

import statistics
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import ClassVar, NotRequired, Self, TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import Hyperparameter, RLParameter, UsageError
from agilerl.protocols import State
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LLMAlgorithm, LossFn, TrainResult, mean_metrics
from agilerl_llm.algorithms.rollout import (
    RolloutRequest,
    Trajectory,
    collect_rollouts,
    padded_rewards,
)
from agilerl_llm.batch import RolloutBatch, Sample
from agilerl_llm.data.environments import EnvLoader
from agilerl_llm.data.loaders import DataLoader, PromptLoader
from agilerl_llm.data.rewards import Judgement
from agilerl_llm.data.rows import Row
from agilerl_llm.model.sampling import SamplingParams
from agilerl_llm.model.scoring import ForwardPass

_SHOWN_CHARACTERS = 2000


@dataclass(frozen=True)
class Advantages:
    per_token: Sequence[np.ndarray]
    """For each scored token of each sample."""
    value_loss: Callable[[list[int]], LossFn] | None = None
    """From the indices of a step's samples to a critic's metrics, whose `loss` is added."""


class _SamplingRecord(TypedDict):
    """Of the latest completions. It is saved with the agent."""

    temperature: float
    signature: list[float]
    """Of the weights that generated them."""
    logprobs: dict[str, Tensor]
    """By `Sample.key`."""
    vllm: NotRequired[bool]


@dataclass
class _Logprobs:
    """By a sample's index. The first two lack only what a step's own forward pass gives."""

    old: dict[int, Tensor]
    reference: dict[int, Tensor] = field(default_factory=dict)
    vllm: dict[int, Tensor] = field(default_factory=dict)
    """Where `old` are the trainer's for the same weights."""


class PolicyGradient(LLMAlgorithm):
    """A subclass gives `advantages`, and may choose another `loss`."""

    loaders, on_policy = (PromptLoader, EnvLoader), True
    min_group_size: ClassVar[int] = 1
    _sampled: _SamplingRecord | None = None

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
    beta = Hyperparameter(0.0, "The weight of the KL term to the reference.", low=0)
    clip_coef = Hyperparameter(0.2, "How far a ratio may move from 1.", low=0)
    clip_high = Hyperparameter[float | None](
        None, "The same upwards. If unset, clip_coef; 1.4 times it for dapo.", low=0
    )
    vllm_importance_sampling_correction = Hyperparameter(
        True, "Weight tokens by the trainer's chance over vLLM's."
    )
    vllm_importance_sampling_cap = Hyperparameter(2.0, "The largest such weight.", low=1)

    @abstractmethod
    def advantages(self, batch: RolloutBatch) -> Advantages:
        """What the policy's loss weights the batch's tokens by."""

    @property
    def loss(self) -> losses.PolicyLoss:
        return losses.PPO_LOSS

    # Collecting

    def rows_per_step(self) -> int:
        return max(1, self.batch_size // self.group_size)

    def sampling_params(self, end_tokens: set[int]) -> SamplingParams:
        if self.min_output_tokens > self.output_limit():
            raise UsageError("min_output_tokens is above max_output_tokens.")
        filters = self.top_k, self.top_p, self.min_p, self.repetition_penalty
        return SamplingParams(end_tokens, self.temperature, *filters, self.min_output_tokens)

    def draw_seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**62, size=count).tolist()

    @classmethod
    def collect(
        cls, agents: Sequence[Self], env: DataLoader, batches: Sequence[Sequence[Row]]
    ) -> list[list[Trajectory]]:
        """For each agent, a group of episodes for each row of its batch."""
        requests = []
        for agent, batch in zip(agents, batches, strict=True):
            rows = [row for row in batch for _ in range(agent.group_size)]
            seeds = agent.draw_seeds(len(rows)) if agent.training else None
            sampler = agent.sampler(env.format, env.max_context_length)
            requests.append(RolloutRequest(sampler, rows, seeds))
        rollouts = collect_rollouts(requests, env, agents[0].ranks)
        for agent, trajectories in zip(agents, rollouts, strict=True):
            agent.record_logprobs((t.sample, t.logprobs) for t in trajectories)
            _fill_unscored(trajectories, agent.group_size)
        return rollouts

    def record_logprobs(self, generated: Iterable[tuple[Sample, ArrayLike]]) -> None:
        """Generation gives the old policy's log-probabilities, which saves a forward pass."""
        self._sampled = {
            "temperature": self.temperature,
            "signature": self.adapter.lora.signature(),
            "logprobs": {s.key: torch.tensor(logp, dtype=torch.float32) for s, logp in generated},
            "vllm": self.backend.vllm is not None,
        }

    # Learning

    @classmethod
    def train_together(
        cls, agents: Sequence[Self], data: DataLoader, batches: Sequence[Sequence[Row]]
    ) -> list[TrainResult]:
        results = []
        for agent, trajectories in zip(agents, cls.collect(agents, data, batches), strict=True):
            metrics, agent._sampled = agent.train_on(trajectories), None
            results.append(_summary(metrics, trajectories, agent.group_size))
        return results

    def train_on(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        samples, rewards = [t.sample for t in trajectories], list(padded_rewards(trajectories))
        batch = RolloutBatch.of(samples, rewards, self.group_size, self.max_length())
        unscored = torch.tensor([not t.is_scored for t in trajectories]).view_as(batch.returns)
        return self.update(replace(batch, unscored=unscored) if unscored.any() else batch)

    def update(self, batch: RolloutBatch) -> dict[str, float]:
        """Learn it `update_epochs` times, in steps of `batch_size` completions."""
        samples, returns = batch.samples, batch.returns
        self.backbone.check_tokens(sample.tokens for sample in samples)
        advantages = self.advantages(batch)
        if batch.unscored is not None:
            pairs = zip(advantages.per_token, batch.unscored.flatten().tolist(), strict=True)
            advantages = replace(advantages, per_token=[own * (not no) for own, no in pairs])
        # With no other term, a completion whose advantage is zero adds nothing to any loss.
        always = bool(self.beta or advantages.value_loss)
        active = np.array([len(a) > 0 and (always or a.any()) for a in advantages.per_token])
        minibatches = self.minibatches(len(samples), block=returns.shape[1])
        steps = [step for step in minibatches if active[step].any()]
        known = self._old_logprobs(samples, [step[active[step]].tolist() for step in steps])
        metrics = [self._step(samples, step, active[step], advantages, known) for step in steps]
        compared = returns if self.min_group_size > 1 else returns.view(1, -1)
        return {"loss": 0.0, **mean_metrics(metrics)} | {
            "reward": float(returns.mean()),
            "equal_reward_groups": float(losses.all_equal(compared).double().mean()),
            "completion_tokens": float(np.mean([len(sample.scored) for sample in samples])),
        }

    def _old_logprobs(self, samples: Sequence[Sample], steps: list[list[int]]) -> _Logprobs:
        """Samples other than this agent's latest are taken to come from its present weights."""
        record, recorded = self._sampled, dict[int, Tensor]()
        weights_changed = from_vllm = False
        if record and record["temperature"] == self.temperature:
            weights_changed = record["signature"] != self.adapter.lora.signature()
            from_vllm = record.get("vllm", False)
            found = ((i, record["logprobs"].get(samples[i].key)) for i in set(chain(*steps)))
            recorded = {i: logp.to(self.device) for i, logp in found if logp is not None}
        first, later = set(chain(*steps[:1])), set(chain(*steps[1:]))
        if not self.adapter.dropout:  # the first step's own pass gives these
            later -= first
        # In half precision, generation rounds so differently that GSPO would clip on it.
        exact = later if self.backbone.full_precision and not from_vllm else set()
        old = {i: logp for i, logp in recorded.items() if weights_changed or i in exact}
        missing = sorted(later - set(old))
        scorer = self.scorer(temperature=self.temperature)
        computed = scorer.per_sample(self.adapter.lora, [samples[i] for i in missing])
        old.update(zip(missing, computed, strict=True))
        return _Logprobs(old, vllm=recorded if from_vllm and not weights_changed else {})

    @property
    def shapes_by_kl(self) -> bool:
        """Whether the KL term changes the advantages, in place of the loss."""
        return False

    def _objective(self) -> losses.Objective:
        high = self.clip_high
        if high is None:
            high = self.loss.clip_high_factor * self.clip_coef
        beta = 0 if self.shapes_by_kl else self.beta
        return losses.Objective(self.loss, (1 - self.clip_coef, 1 + high), beta)

    def _step(
        self,
        samples: Sequence[Sample],
        minibatch: np.ndarray,
        active: np.ndarray,
        advantages: Advantages,
        known: _Logprobs,
    ) -> dict[str, float]:
        """Only the `active` samples go through the model, but all of them count in the weights."""
        objective, scorer = self._objective(), self.scorer(temperature=self.temperature)
        lengths = torch.tensor([len(samples[i].scored) for i in minibatch], device=self.device)
        weights = objective.loss.weights(lengths, self.output_limit())[torch.from_numpy(active)]
        indices = minibatch[active].tolist()
        value_loss = advantages.value_loss and advantages.value_loss(indices)
        if self.beta and not self.is_at_reference():
            missing = [i for i in indices if i not in known.reference]
            found = scorer.per_sample(self.reference_lora, [samples[i] for i in missing])
            known.reference.update(zip(missing, found, strict=True))

        def loss_fn(output: ForwardPass, part: slice) -> dict[str, Tensor]:
            with torch.set_grad_enabled(not self.liger):  # Liger computes its own
                logp = output.logp

            def lookup(cache: dict[int, Tensor], default: Tensor) -> Tensor:
                """[samples, length]. What the cache lacks is filled in from `default`."""
                rows = zip(indices[part], default.detach(), output.mask, strict=True)
                return pad_sequence([cache.setdefault(i, row[m]) for i, row, m in rows], True)

            metrics = dict(value_loss(output, part)) if value_loss else {}
            old, correction = lookup(known.old, logp), None
            reference = lookup(known.reference, logp) if self.beta else None
            if known.vllm:
                gap = old - lookup(dict(known.vllm), old)
                metrics["sampler_gap"] = gap.abs().sum() / lengths[torch.from_numpy(active)].sum()
                if self.vllm_importance_sampling_correction:
                    correction = gap.exp().clamp(max=self.vllm_importance_sampling_cap)
            rows = output.rows_from([advantages.per_token[i] for i in indices[part]])
            inputs = losses.PolicyInputs(
                output.mask, weights[part], output.pad(rows), old, reference, correction
            )
            if reference is not None:
                metrics["kl"] = inputs.total(divergence := losses.kl(logp, reference))
                if self.shapes_by_kl:
                    bonus = self.beta * losses.below_the_mean(divergence.detach(), output.mask)
                    inputs = replace(inputs, advantages=inputs.advantages + bonus)
            if self.liger:
                loss = self.liger.policy(output, inputs, objective)
            else:
                loss = losses.policy_loss(logp, inputs, objective, metrics.get("kl", 0))
            return metrics | {"loss": loss + metrics.get("loss", 0)}

        metrics = self.optimizer_step(scorer, [samples[i] for i in indices], loss_fn)
        if self.ranks.count > 1:  # a later step may give these samples to another process
            for cache in (known.old, known.reference):
                shared = self.ranks.joined((i, cache[i].cpu()) for i in indices if i in cache)
                cache.update((i, logp.to(self.device)) for i, logp in shared)
        return metrics

    def state_dict(self) -> State:
        return super().state_dict() | {"sampled": self._sampled}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._sampled = state["sampled"]


def _fill_unscored(trajectories: Sequence[Trajectory], group_size: int) -> None:
    """They get their group's mean, or else the batch's, and so move no baseline."""
    for start in range(0, len(trajectories), group_size):
        group = trajectories[start : start + group_size]
        known = [t for t in group if t.is_scored] or [t for t in trajectories if t.is_scored]
        for trajectory in group if known else ():
            if not trajectory.is_scored:
                trajectory.rewards[-1] = statistics.mean(sum(t.rewards) for t in known)


def _summary(
    metrics: Mapping[str, float], trajectories: Sequence[Trajectory], group_size: int
) -> TrainResult:
    """For the journal, with the last group's best and worst completion."""
    summary = dict[str, object](metrics)
    returns = np.array([sum(trajectory.rewards) for trajectory in trajectories])
    if (turns := np.mean([len(trajectory.rewards) for trajectory in trajectories])) > 1:
        summary["turns"] = float(turns)
    summary["out_of_context"] = float(np.mean([t.out_of_context for t in trajectories]))
    summary["unscored"] = float(np.mean([not t.is_scored for t in trajectories]))
    summary |= mean_metrics(map(_details, trajectories))
    start = len(trajectories) - group_size if group_size > 1 else 0
    extremes = {start + int(pick(returns[start:])) for pick in (np.argmax, np.argmin)}
    summary["samples"] = [
        {
            "prompt": trajectories[i].prompt_text[-_SHOWN_CHARACTERS:],
            "completion": trajectories[i].transcript[:_SHOWN_CHARACTERS],
            "reward": float(returns[i]),
            **_notes(trajectories[i].judgement),
        }
        for i in sorted(extremes)
    ]
    return TrainResult(summary, returns)


def _details(trajectory: Trajectory) -> dict[str, float]:
    details = {name: float(count) for name, count in trajectory.counts.items()}
    if judgement := trajectory.judgement:
        details |= {f"rewards/{name}": value for name, value in judgement.parts.items()}
        details |= {f"logged/{name}": value for name, value in judgement.logged.items()}
    return details


def _notes(judgement: Judgement | None) -> dict[str, object]:
    notes = {**judgement.parts, **judgement.extras} if judgement else {}
    return {"notes": notes} if notes else {}
