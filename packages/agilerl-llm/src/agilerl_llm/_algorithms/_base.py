"""What the language algorithms share: settings, the optimiser step, and answering a prompt."""

import logging
import statistics
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms.core.registry import RLParameter
from agilerl.plugin_api import Hyperparameter, UsageError, integer, refuse_unbuilt
from agilerl_llm._algorithms._member import AdapterAgent
from agilerl_llm._algorithms._schedule import (
    CosineLRScheduleConfig,
    as_hyperparameters,
    cosine_factor,
)
from agilerl_llm._data._gyms import Gym
from agilerl_llm._data._rows import Row
from agilerl_llm._model._generation import generate
from agilerl_llm._model._loading import model_settings, open_model
from agilerl_llm._model._lora import Lora
from agilerl_llm._model._sampling import Completion, Sampling
from agilerl_llm._model._scoring import Sample, Scorer

_log = logging.getLogger("agilerl")
_OUTPUT_TOKENS = 256
_COSINE = "cosine_lr_schedule_config"
Terms = Callable[[Tensor, slice], Mapping[str, Tensor]]
"""From one pass's log-probabilities, and its place in the batch, to its share of each metric."""


class LLMAlgorithm(AdapterAgent):
    """A LoRA adapter on a frozen model, given by `model_name` or as `actor_network`.

    Agents on the same model share it. One that comes with an adapter starts from that adapter, and
    keeps a copy as its reference. `model_config` holds keywords of `from_pretrained`. Positions
    always come from the tokens themselves, as `calc_position_embeddings` asks.
    """

    schedule = (4096, 64)
    init_hp_keywords: ClassVar[Mapping[str, str]] = {
        **{name: name for name in ("pad_token_id", "pad_token", "use_vllm", "use_liger_loss")},
        **dict.fromkeys(("cosine_lr_scheduler", _COSINE), _COSINE),
        **{name: f"lora_config.{name}" for name in ("lora_alpha", "lora_dropout")},
        **dict.fromkeys(("target_modules", "lora_target_modules"), "lora_config.target_modules"),
        "lora_r": "lora_config.r",
    }
    _gym: ClassVar[type[Gym]]

    lr = Hyperparameter(1e-4, "Adam's step size.", above=0, search=RLParameter(2e-5, 1e-3, 0.5, 2))
    batch_size = Hyperparameter(16, "Completions or rows in one step.", low=1, high=2**20)
    max_grad_norm = Hyperparameter(1.0, "Gradients are clipped to this norm.", above=0)
    update_epochs = Hyperparameter(1, "Times that each batch is learned.", low=1, high=1000)
    schedule_steps = Hyperparameter[int | None](
        None, "Optimiser steps over which lr decays as a cosine.", low=1, kind=int
    )
    warmup_proportion = Hyperparameter(0.0, "The share of those that warm up.", low=0, high=1)
    max_output_tokens = Hyperparameter[int | None](
        None, "If unset, what max_model_len leaves, or 256.", low=1, high=2**20, kind=int
    )
    max_model_len = Hyperparameter[int | None](
        None, "Tokens of prompt and completion together.", low=2, kind=int
    )
    use_separate_reference_adapter = Hyperparameter(
        False, "Renew the reference at each pass over the data."
    )
    micro_batch_size_per_gpu = Hyperparameter[int | None](
        None, "Completions or rows in one pass. If unset, by size.", low=1, kind=int
    )
    gradient_checkpointing = Hyperparameter[bool | None](
        None, "If unset, where a pass would keep over 2 GiB.", kind=bool
    )
    reduce_memory_peak = Hyperparameter(False, "Take one prompt or completion at a time.")
    share_prompts = Hyperparameter(True, "Compute each prefix once, if the model allows.")

    def __init__(
        self,
        pad_token_id: int | None = None,
        pad_token: str | None = None,
        model_name: str | None = None,
        actor_network: Any = None,
        model_config: Mapping[str, Any] | None = None,
        lora_config: Any = None,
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
        accelerator: None = None,
        seed: int | None = 42,
        *,
        tokenizer: Any = None,
        net_config: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        use_vllm: bool = False,
        vllm_config: None = None,
        torch_compiler: None = None,
        calc_position_embeddings: bool = True,
        wrap: bool = True,
        **options: Any,
    ) -> None:
        named = {k: v for k, v in locals().items() if k in vars(LLMAlgorithm) and v is not None}
        refuse_unbuilt(use_liger_loss=use_liger_loss, use_vllm=use_vllm, vllm_config=vllm_config)
        refuse_unbuilt(torch_compiler=torch_compiler)
        options = {name: value for name, value in options.items() if value is not None}
        if cosine_lr_schedule_config:
            options |= as_hyperparameters(cosine_lr_schedule_config)
        model = model_name if actor_network is None else actor_network
        if model is None:
            raise UsageError(f"{self.algo} needs a model: give model_name or actor_network.")
        if device is None:
            device = getattr(model, "device", "auto") if isinstance(model, nn.Module) else "auto"
        super().__init__(device=device, accelerator=accelerator, seed=seed, **named, **options)
        if self.warmup_proportion and self.schedule_steps is None:
            raise UsageError("warmup_proportion is a share of schedule_steps, which is not set.")
        self._build(
            open_model(model, model_settings(model_config), self.device),
            lora_config,
            net_config,
            tokenizer,
        )
        if pad_token_id is None and pad_token is not None:
            pad_token_id = self.tokenizer.convert_tokens_to_ids(pad_token)
        self.pad_token_id = (
            None if pad_token_id is None else integer("pad_token_id", pad_token_id, 0)
        )

    @abstractmethod
    def learn(self, batch: Any, /) -> dict[str, float]: ...

    def _rows_per_step(self) -> int:
        return self.batch_size

    def _practise(self, gym: Any, rows: Sequence[Row]) -> dict[str, Any]:
        """Learn from training rows, and return metrics for the journal."""
        return self.learn(gym._batch(rows))

    @abstractmethod
    def _judge(self, gym: Any, rows: Sequence[Row]) -> list[float]:
        """A score for each row. It changes nothing, and draws nothing."""

    def test(self, env: Gym, loop: int = 1) -> float:
        """The mean score of the first `loop` held-out batches, also appended to `fitness`."""
        self._check_gym(env)
        rows = env._test[: integer("loop", loop) * env.data_batch_size_per_gpu]
        self.fitness.append(statistics.fmean(self._judge(env, rows)))
        return self.fitness[-1]

    def act(self, observation: Any) -> str:
        """The greedy answer to text or a list of messages, put as in training."""
        chat = self._chat()
        prompt = chat.prompt(observation).tokens
        ((completion,),) = self._generate([prompt], 1, None, chat.tokenizer.eos_token_id)
        return chat.decode(completion.tokens)

    def _check_gym(self, gym: object) -> None:
        if not isinstance(gym, self._gym):
            raise UsageError(f"{self.algo} needs a {self._gym.__name__}, not {type(gym).__name__}.")

    def _context(self, *more: int | None) -> int | None:
        """The tightest limit on prompt and completion together."""
        return min(filter(None, (self.max_model_len, self._backbone.context, *more)), default=None)

    def _output_limit(self) -> int:
        return self.max_output_tokens or self.max_model_len or _OUTPUT_TOKENS

    def _check_tokens(self, rows: Iterable[np.ndarray]) -> None:
        size = self._backbone.vocabulary
        if any(len(tokens) and not 0 <= tokens.min() <= tokens.max() < size for tokens in rows):
            raise UsageError(
                f"A token is outside the model's vocabulary of {size:,}. Is this its tokenizer?"
            )

    def _sampling(self, end_tokens: set[int]) -> Sampling:
        return Sampling(end_tokens)

    def _generate(
        self,
        prompts: Sequence[np.ndarray],
        count: int,
        rng: np.random.Generator | None,
        end_token: int | None,
        context: int | None = None,
    ) -> list[list[Completion]]:
        self._check_tokens(prompts)
        context, limits = self._context(context), []
        for i, prompt in enumerate(prompts, 1):
            if not len(prompt):
                raise UsageError(f"Prompt {i} is empty.")
            limits.append(min(self._output_limit(), context - len(prompt) if context else 2**62))
            if limits[-1] < 1:
                raise UsageError(
                    f"Prompt {i} has {len(prompt)} tokens, and the limit is {context}."
                )
        ends = self._backbone.end_tokens | ({end_token} if end_token is not None else set())
        return generate(
            self._backbone,
            self._adapter.lora,
            prompts,
            limits,
            count,
            self._sampling(ends),
            rng,
            shared=self.share_prompts and self._backbone.shares,
            singly=self.reduce_memory_peak,
        )

    def _scorer(self, unit: int = 1, temperature: float = 1.0) -> Scorer:
        """`unit` samples make one of the rows that `micro_batch_size_per_gpu` counts."""
        rows = self.micro_batch_size_per_gpu or (1 if self.reduce_memory_peak else None)
        shared = self.share_prompts and self._backbone.shares
        size = rows and rows * unit
        return Scorer(self._backbone, shared, temperature, unit, size, self.gradient_checkpointing)

    def _is_at(self, frozen: Lora | None) -> bool:
        """Whether a training pass gives that adapter's log-probabilities, so that it needs none."""
        return not self._adapter.dropout and self._adapter.lora.equals(frozen)

    def _minibatches(self, count: int, size: int, block: int = 1) -> Iterator[np.ndarray]:
        """Positions, in order at first. Later epochs shuffle them in whole blocks."""
        order = np.arange(count)
        for epoch in range(self.update_epochs):
            if epoch and count > size:
                order = self.rng.permutation(order.reshape(-1, block)).ravel()
            yield from np.split(order, range(size, count, size))

    def _measure(self, scorer: Scorer, samples: Sequence[Sample], terms: Terms) -> dict[str, float]:
        lora = self._adapter.lora
        return _summed(terms(scorer(lora, samples[part]), part) for part in scorer.passes(samples))

    def _update(self, scorer: Scorer, samples: Sequence[Sample], terms: Terms) -> dict[str, float]:
        """One optimiser step on the metric `loss`. Returns the metrics, summed over the passes."""
        adapter, passes = self._adapter, []
        adapter.zero_grad()  # an error may have cut the last step short
        for part in scorer.passes(samples):
            dropout = (adapter.dropout, int(self.rng.integers(2**62))) if adapter.dropout else None
            with scorer.learning(adapter.lora, samples[part], dropout) as logp:
                passes.append(terms(logp, part))
                passes[-1]["loss"].backward()
        lr = self.lr
        if self.schedule_steps:
            lr *= cosine_factor(self.updates, self.schedule_steps, self.warmup_proportion)
            if self.updates == self.schedule_steps:
                _log.warning(
                    "The schedule's %d steps are over, and lr stays at its last.", self.updates
                )
        return _summed(passes) | {"grad_norm": adapter.step(lr, self.max_grad_norm), "lr": lr}


def _summed(passes: Iterable[Mapping[str, Tensor]]) -> dict[str, float]:
    passes = list(passes)
    return {name: sum(float(values[name].detach()) for values in passes) for name in passes[0]}


def mean_metrics(steps: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Each number's mean over the steps that have it, and the last of anything else."""
    values = defaultdict(list)
    for step in steps:
        for name, value in step.items():
            values[name].append(value)
    return {k: sum(v) / len(v) if isinstance(v[-1], float) else v[-1] for k, v in values.items()}
