"""The algorithms as users import them, with the methods that a hand-written loop calls."""

import math
import statistics
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from peft import LoraConfig
from torch import Tensor

from agilerl.plugin_api import UsageError, integer, refuse_unbuilt, translated
from agilerl.protocols import State
from agilerl_llm.algorithms import base, dpo, grpo, ilql, ppo_llm, reinforce_llm, sft
from agilerl_llm.algorithms.policy_gradient import PolicyGradient
from agilerl_llm.algorithms.processor import TokenizerSource
from agilerl_llm.algorithms.rollout import Trajectory, padded_rewards
from agilerl_llm.algorithms.supervised import SupervisedAlgorithm
from agilerl_llm.backends import vllm
from agilerl_llm.batch import DatasetBatch, Sample
from agilerl_llm.compat.gyms import Gym, MultiTurnGym
from agilerl_llm.compat.tensors import (
    Completions,
    Experiences,
    PaddedBatch,
    dataset_batch,
    padded_groups,
    padded_rows,
    rollout_batch,
    unpadded_prompts,
)
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.loaders import DataLoader
from agilerl_llm.data.rows import Row
from agilerl_llm.model.loading import ModelSource, PathLike

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["BC_LM", "CISPO", "DPO", "GRPO", "GSPO", "ILQL", "LLMPPO", "LLMREINFORCE", "SFT"]

_COSINE = "cosine_lr_schedule_config"


@dataclass
class CosineLRScheduleConfig:
    """A linear warm-up, then a cosine decay. `num_epochs` counts optimiser steps, not passes."""

    num_epochs: int
    warmup_proportion: float


class VLLMConfig(vllm.VLLMConfig):
    __doc__ = vllm.VLLMConfig.__doc__
    __init__ = translated(vllm.VLLMConfig.__init__)


class Metrics(dict[str, float]):
    """Each can also be read as AgileRL names it, with `mean_` before it."""

    def __missing__(self, key: str) -> float:
        name = {"mean_vf_loss": "value_loss"}.get(key, str(key).removeprefix("mean_"))
        if name in self:
            return self[name]
        if key == "mean_kl":  # with a beta of 0 it is not measured
            return math.nan
        raise KeyError(f"{key!r} is not among the metrics {list(self)}")


def _schedule_hyperparameters(given: object) -> dict[str, object]:
    """From the configuration, or a mapping of its two fields."""
    fields = vars(given) if isinstance(given, CosineLRScheduleConfig) else given
    if not isinstance(fields, Mapping) or set(fields) != {"num_epochs", "warmup_proportion"}:
        raise UsageError(f"A cosine schedule has num_epochs and warmup_proportion, not {given!r}.")
    return {
        "schedule_steps": fields["num_epochs"],
        "warmup_proportion": fields["warmup_proportion"],
    }


class LLMAlgorithm(base.LLMAlgorithm):
    """AgileRL's constructor, `learn` and `test`. Positions always come from the tokens themselves,
    as `calc_position_embeddings` asks. `pad_token_id` only fills the tensors of `get_action`.
    """

    init_hp_keywords: ClassVar[Mapping[str, str]] = {
        **{name: name for name in ("pad_token_id", "pad_token", "use_vllm", "use_liger_loss")},
        "model_name": "model_name",
        "quantization": "quantization_config",
        **dict.fromkeys(("cosine_lr_scheduler", _COSINE), _COSINE),
        **{name: f"lora_config.{name}" for name in ("lora_alpha", "lora_dropout")},
        **dict.fromkeys(("target_modules", "lora_target_modules"), "lora_config.target_modules"),
        "lora_r": "lora_config.r",
    }

    @translated
    def __init__(
        self,
        pad_token_id: int | None = None,
        pad_token: str | None = None,
        model_name: str | None = None,
        actor_network: ModelSource | None = None,
        model_config: Mapping[str, object] | None = None,
        lora_config: LoraConfig | Mapping[str, object] | bool | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        max_grad_norm: float | None = None,
        update_epochs: int | None = None,
        micro_batch_size_per_gpu: int | None = None,
        reduce_memory_peak: bool = False,
        gradient_checkpointing: bool | None = None,
        use_separate_reference_adapter: bool = False,
        use_liger_loss: bool = False,
        cosine_lr_schedule_config: CosineLRScheduleConfig | None = None,
        accelerator: "Accelerator | None" = None,
        seed: int | None = 42,
        *,
        tokenizer: TokenizerSource | None = None,
        net_config: Mapping[str, object] | None = None,
        device: str | torch.device | None = None,
        use_vllm: bool = False,
        vllm_config: vllm.VLLMConfig | Mapping[str, object] | None = None,
        torch_compiler: None = None,
        calc_position_embeddings: bool = True,
        **options: Any,
    ) -> None:
        refuse_unbuilt(torch_compiler=torch_compiler)
        options |= {
            "batch_size": batch_size,
            "lr": lr,
            "max_grad_norm": max_grad_norm,
            "update_epochs": update_epochs,
            "micro_batch_size_per_gpu": micro_batch_size_per_gpu,
            "reduce_memory_peak": reduce_memory_peak,
            "gradient_checkpointing": gradient_checkpointing,
            "use_separate_reference_adapter": use_separate_reference_adapter,
        }
        options = {name: value for name, value in options.items() if value is not None}
        if cosine_lr_schedule_config:
            options |= _schedule_hyperparameters(cosine_lr_schedule_config)
        super().__init__(
            model_name=model_name,
            actor_network=actor_network,
            model_config=model_config,
            tokenizer=tokenizer,
            lora_config=lora_config,
            net_config=net_config,
            device=device,
            accelerator=accelerator,
            use_vllm=use_vllm,
            vllm_config=vllm_config,
            use_liger_loss=use_liger_loss,
            seed=seed,
            **options,
        )
        if pad_token_id is None and pad_token is not None:
            pad_token_id = self.tokenizer.convert_tokens_to_ids(pad_token)
        self.pad_token_id = (
            None if pad_token_id is None else integer("pad_token_id", pad_token_id, 0)
        )

    @property
    def accelerator(self) -> "Accelerator | None":
        return self.ranks.accelerator

    @property
    def use_vllm(self) -> bool:
        return self.backend.vllm is not None

    @property
    def use_liger_loss(self) -> bool:
        return self.backend.use_liger

    @abstractmethod
    def learn(self, batch: Any, /) -> dict[str, float]:
        """Each algorithm says what its batch is. Returns metrics, among them `loss`."""

    def test(self, env: Gym, loop: int = 1) -> float:
        """The mean score of the first `loop` held-out batches, also appended to `fitness`."""
        self.check_loader(env, MultiTurnGym)
        count = integer("loop", loop) * env.data_batch_size_per_gpu * self.ranks.count
        (scores,) = base.evaluate_agents([self], env, env.test_rows[:count])
        self.fitness.append(statistics.fmean(scores))
        return self.fitness[-1]

    def _adopt_format(self, batch: object) -> None:
        """A gym's batch says how its text was formatted."""
        if isinstance(batch, Mapping) and isinstance(format := batch.get("chat"), ChatFormat):
            self.processor.adopt(format)

    @translated
    def save_checkpoint(self, path: PathLike, weights_only: bool = False) -> None:
        super().save_checkpoint(path, weights_only)

    @translated
    def load_checkpoint(
        self, path: PathLike, load_optimizer: bool = True, overwrite_reference_adapter: bool = False
    ) -> None:
        """With `overwrite_reference_adapter`, the loaded policy becomes the reference."""
        super().load_checkpoint(path)
        for network, _ in () if load_optimizer else self.trainable().values():
            network.moments = []
        if overwrite_reference_adapter:
            self.set_reference_policy()

    def state_dict(self) -> State:
        return super().state_dict() | {"pad_token_id": self.pad_token_id}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.pad_token_id = state["pad_token_id"]


class _PolicyGradient(LLMAlgorithm, PolicyGradient):
    @translated
    def get_action(
        self, prompts: Sequence[PaddedBatch] | PaddedBatch, training: bool = True
    ) -> Completions:
        """For each prompt, [group, length] tokens of prompt and completion, and a mask that is one
        shorter and true where the next token is the completion's. Out of training, one greedy row.
        """
        prompts = [prompts] if isinstance(prompts, Mapping) else prompts
        tokens, first = unpadded_prompts(prompts, self.ranks), prompts[0] if prompts else {}
        # A process may have been served no prompt.
        given = [(first.get("eos_token_id"), first.get("max_context_length"))] if prompts else []
        end, max_length = self.ranks.joined(given)[0]
        if training := training and self.training:
            self._adopt_format(first)
        sampler = self.sampler(first.get("chat") or end, max_length)
        self.check_prompts(sampler, tokens)
        count, seeds = self.group_size if training else 1, None
        tokens = [prompt for prompt in tokens for _ in range(count)]
        if training:  # every process draws them all, so that the generators stay in step
            counts = self.ranks.each(len(tokens))
            seeds = self.draw_seeds(sum(counts))[sum(counts[: self.ranks.index]) :][: len(tokens)]
        completions = sampler.generate(tokens, seeds)
        samples = [
            Sample.of_response(p, c.tokens) for p, c in zip(tokens, completions, strict=True)
        ]
        if training:
            logprobs = (completion.logprobs for completion in completions)
            self.record_logprobs(self.ranks.joined(zip(samples, logprobs, strict=True)))
        return Completions(*self._padded(samples, count, end))

    def play(self, env: Gym) -> Experiences:
        """Play the gym's next batch, a group for each row, and return what `learn` takes. Masks are
        true only for the agent's own tokens, and rewards are [prompts, group, most turns].
        """
        self.check_loader(env)
        if self.training:
            self.processor.adopt(env.format)
        (trajectories,) = self.collect([self], env, [env.next_rows(self.ranks)])
        return self._experiences(trajectories)

    @translated
    def learn(self, experiences: Sequence[object]) -> dict[str, float]:
        """Takes `(completion_ids, action_masks, rewards)`. Rewards are [prompts, group], or
        [prompts, group, turns] with zeros after an episode's end.
        """
        limit = self.max_length()
        batch = rollout_batch(experiences, limit, self.min_group_size, self.ranks)
        return Metrics(self.update(batch))

    def train_on(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        if _is_overridden(self.learn, _PolicyGradient.learn):
            return self.learn(self._experiences(trajectories))
        return super().train_on(trajectories)

    def _experiences(self, trajectories: Sequence[Trajectory]) -> Experiences:
        """This process's groups."""
        size = self.group_size
        ids, masks = self._padded([trajectory.sample for trajectory in trajectories], size, None)
        rewards = torch.from_numpy(padded_rewards(trajectories)).unflatten(0, (-1, size))
        local = self.ranks.span(len(ids))
        return ids[local], masks[local], rewards[local]

    def _padded(
        self, samples: Sequence[Sample], size: int, end: int | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        groups = [samples[start : start + size] for start in range(0, len(samples), size)]
        pad = end if self.pad_token_id is None else self.pad_token_id
        return padded_groups(groups, pad, self.device)


class _Supervised(LLMAlgorithm, SupervisedAlgorithm):
    @translated
    def learn(self, batch: Mapping[str, object], training: bool = True) -> dict[str, float]:
        """Takes a batch of its gym. Out of training it only measures."""
        typed = dataset_batch(batch, self.loaders[0], self.max_length(), self.ranks)
        if not training:
            return Metrics(self.measure(typed))
        self._adopt_format(batch)
        return Metrics(self.update(typed))

    def train_on(self, data: DataLoader, rows: Sequence[Row]) -> dict[str, float]:
        if _is_overridden(self.learn, _Supervised.learn):
            return self.learn(padded_rows(data, rows[self.ranks.span(len(rows))]))
        return super().train_on(data, rows)


def _is_overridden(method: object, original: object) -> bool:
    """The loops go through a user's own `learn`, which expects padded tensors."""
    return getattr(method, "__func__", None) is not original


class GRPO(_PolicyGradient, grpo.GRPO):
    __doc__ = grpo.GRPO.__doc__


class GSPO(GRPO, grpo.GSPO):
    __doc__ = grpo.GSPO.__doc__


class CISPO(GRPO, grpo.CISPO):
    __doc__ = grpo.CISPO.__doc__


class LLMPPO(_PolicyGradient, ppo_llm.LLMPPO):
    __doc__ = ppo_llm.LLMPPO.__doc__


class LLMREINFORCE(_PolicyGradient, reinforce_llm.LLMREINFORCE):
    __doc__ = reinforce_llm.LLMREINFORCE.__doc__


class DPO(_Supervised, dpo.DPO):
    __doc__ = dpo.DPO.__doc__


class SFT(_Supervised, sft.SFT):
    __doc__ = sft.SFT.__doc__


class BC_LM(SFT, sft.BC_LM):
    __doc__ = sft.BC_LM.__doc__


class ILQL(BC_LM, ilql.ILQL):
    __doc__ = ilql.ILQL.__doc__

    @translated
    def score(self, batch: DatasetBatch) -> list[float]:
        return super().score(batch)


PPO, REINFORCE = LLMPPO, LLMREINFORCE
"""Their names within `agilerl.algorithms.ppo_llm` and `reinforce_llm`."""


@translated
def save_llm_checkpoint(agent: LLMAlgorithm, path: PathLike, weights_only: bool = False) -> None:
    """Write the agent as a folder. `weights_only` leaves out Adam's moments."""
    agent.save_checkpoint(path, weights_only)
