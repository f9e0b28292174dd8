"""What the language algorithms share: settings, the optimiser step, and answering a prompt."""

import logging
import statistics
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from agilerl.plugin_api import Hyperparameter, RLParameter, UsageError, integer, refuse_unbuilt
from agilerl_llm.algorithms.member import AdapterAgent
from agilerl_llm.algorithms.placement import Placement
from agilerl_llm.algorithms.play import Player, Voice, play
from agilerl_llm.algorithms.questions import one_question, several_questions
from agilerl_llm.algorithms.schedule import (
    CosineLRScheduleConfig,
    as_hyperparameters,
    cosine_factor,
)
from agilerl_llm.backends.liger import Liger
from agilerl_llm.backends.vllm import Engine, VLLMConfig
from agilerl_llm.data.chat import Chat
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.games import MultiTurnGym
from agilerl_llm.data.messages import options_of
from agilerl_llm.data.rows import Row
from agilerl_llm.model.generation import Guide, OwnGenerator, Request
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.sampling import Completion, Sampling
from agilerl_llm.model.scoring import IDLE, Pass, Sample, Scorer
from agilerl_llm.model.trained import Trained

_log = logging.getLogger("agilerl")
_OUTPUT_TOKENS = 256
_JUDGED_TOGETHER = 128
_COSINE = "cosine_lr_schedule_config"
Terms = Callable[[Pass, slice], Mapping[str, Tensor]]
"""From one pass, and its place in the batch, to its share of each metric."""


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
    _gyms: ClassVar[tuple[type[Gym], ...]]
    """Those that it learns from."""
    _samples_to_learn: ClassVar[bool] = False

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
        accelerator: Any = None,
        seed: int | None = 42,
        *,
        tokenizer: Any = None,
        net_config: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        use_vllm: bool = False,
        vllm_config: VLLMConfig | Mapping[str, Any] | None = None,
        torch_compiler: None = None,
        calc_position_embeddings: bool = True,
        wrap: bool = True,
        **options: Any,
    ) -> None:
        named = {k: v for k, v in locals().items() if k in vars(LLMAlgorithm) and v is not None}
        refuse_unbuilt(torch_compiler=torch_compiler)
        placement = self._placement = Placement(accelerator, use_vllm, vllm_config, use_liger_loss)
        if placement.vllm and not self._samples_to_learn:
            raise UsageError(
                f"{self.algo} generates nothing to learn from, so it takes no use_vllm."
            )
        placement.require_libraries()
        options = {name: value for name, value in options.items() if value is not None}
        if cosine_lr_schedule_config:
            options |= as_hyperparameters(cosine_lr_schedule_config)
        model = model_name if actor_network is None else actor_network
        if model is None:
            raise UsageError(f"{self.algo} needs a model: give model_name or actor_network.")
        seed = self._ranks.on_main(lambda: int(torch.randint(2**31, ())) if seed is None else seed)
        device = placement.device(device, model, quiet=bool(options.get("index")))
        super().__init__(device=device, seed=seed, **named, **options)
        if self.warmup_proportion and self.schedule_steps is None:
            raise UsageError("warmup_proportion is a share of schedule_steps, which is not set.")
        opened = placement.open(model, model_config, self.device)
        self._build(opened, lora_config, net_config, tokenizer)
        self._liger = Liger(self._backbone) if placement.liger else None
        self._generator()
        if pad_token_id is None and pad_token is not None:
            pad_token_id = self.tokenizer.convert_tokens_to_ids(pad_token)
        self.pad_token_id = (
            None if pad_token_id is None else integer("pad_token_id", pad_token_id, 0)
        )

    @abstractmethod
    def learn(self, batch: Any, /) -> dict[str, float]: ...

    def _rows_per_step(self) -> int:
        return self.batch_size

    @classmethod
    def _lessons(cls, agents: Sequence[Any], gym: Gym, rows: Sequence[Sequence[Row]]) -> list[Any]:
        """From each agent's training rows to what it practises on."""
        return [agent._batch_of(gym, own) for agent, own in zip(agents, rows, strict=True)]

    def _practise(self, lesson: Any) -> dict[str, Any]:
        """Learn, and return metrics for the journal."""
        return self.learn(lesson)

    def _batch_of(self, gym: Gym, rows: Sequence[Row]) -> Any:
        """This process's part."""
        return gym._batch(rows[self._ranks.span(len(rows))])

    def _judge(self, batch: Any) -> list[float]:
        """A score for each row of a gym that has no games."""
        raise NotImplementedError

    def test(self, env: Gym, loop: int = 1) -> float:
        """The mean score of the first `loop` held-out batches, also appended to `fitness`."""
        self._check_gym(env, MultiTurnGym)
        rows = env._test[: integer("loop", loop) * env.data_batch_size_per_gpu * self._ranks.count]
        self.fitness.append(statistics.fmean(judge([self], env, rows)[0]))
        return self.fitness[-1]

    def act(
        self,
        observation: Any,
        *,
        tools: Sequence[Mapping[str, object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        """The greedy answer to text or a list of messages, put as in training. A list of either
        gets a list of answers. The keywords are as the columns of those names, and default to
        what all training rows had there.
        """
        chat, several = self._chat(), several_questions(observation)
        voice = self._voice(chat)
        keywords = self._usual | options_of({"chat_template_kwargs": chat_template_kwargs})
        usual_tools = keywords.pop("tools", None)
        row = {"tools": usual_tools if tools is None else tools, "chat_template_kwargs": keywords}
        questions = [observation] if several is None else several
        prompts = [chat.prompt(one_question(question), row).tokens for question in questions]
        self._check_prompts(voice, prompts)
        said = [completion.tokens for completion in self._generate(voice, prompts)]
        ends, unset = voice.request.sampling.end_tokens, not self.max_output_tokens
        if unset and any(len(own) == _OUTPUT_TOKENS and own[-1] not in ends for own in said):
            _log.warning("An answer was cut at %d tokens. Set max_output_tokens.", _OUTPUT_TOKENS)
        answers = list(map(chat.decode, said))
        return answers[0] if several is None else answers

    def _check_gym(self, gym: object, *more: type[Gym]) -> None:
        if not isinstance(gym, (*self._gyms, *more)):
            names = " or a ".join(kind.__name__ for kind in self._gyms)
            raise UsageError(f"{self.algo} needs a {names}, not {type(gym).__name__}.")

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

    def _generation_config(self, ends: Iterable[int]) -> GenerationConfig:
        """The model's own would sample, with penalties of its own."""
        sampling, own = self._sampling({*self._ends, *ends}), self._backbone.model.generation_config
        limit = self.max_output_tokens
        if self._samples_to_learn and not self.max_model_len:  # its score rests on the default too
            limit = self._output_limit()
        return GenerationConfig(
            do_sample=False,
            bos_token_id=own.bos_token_id,
            eos_token_id=sorted(sampling.end_tokens) or None,
            pad_token_id=own.pad_token_id,
            repetition_penalty=sampling.repetition_penalty,
            min_new_tokens=sampling.min_tokens or None,
            max_new_tokens=limit,
            max_length=None if limit else self._context(),
        )

    def _guide(self) -> Guide | None:
        return None

    def _generator(self) -> Engine | OwnGenerator:
        if config := self._placement.vllm:
            limits = self._adapter.max_rank, self._context()
            return Engine.join(self._backbone, config, self._ranks, *limits)
        return OwnGenerator(self._backbone)

    def _voice(self, chat: Chat | int | None, context: int | None = None) -> Voice:
        """Prompts that come from no gym may name an end token in place of their chat."""
        ends = set(self._ends)
        if isinstance(chat, Chat):
            chat.model_ends |= ends
            ends |= chat.ends
        elif chat is not None:
            ends.add(chat)
        ways = self.share_prompts and self._backbone.shares, self.reduce_memory_peak
        request = Request(self._adapter.lora, self._sampling(ends), *ways, self._guide())
        return Voice(self._generator(), request, self._output_limit(), self._context(context))

    def _voice_in(self, gym: Gym) -> Voice:
        return self._voice(gym._chat, gym.max_context_length)

    def _generate(
        self, voice: Voice, prompts: Sequence[np.ndarray], seeds: Sequence[int] | None = None
    ) -> list[Completion]:
        with voice.generator.ready():
            return voice.generator.generate([voice.ask(prompts, seeds)])[0]

    def _check_prompts(self, voice: Voice, prompts: Sequence[np.ndarray]) -> None:
        self._check_tokens(prompts)
        for i, prompt in enumerate(prompts, 1):
            voice.check(prompt, f"Prompt {i}")

    def _scorer(self, unit: int = 1, temperature: float = 1.0) -> Scorer:
        """`unit` samples make one of the rows that `micro_batch_size_per_gpu` counts."""
        rows = self.micro_batch_size_per_gpu or (1 if self.reduce_memory_peak else None)
        shared = self.share_prompts and self._backbone.shares
        sizes = unit, rows and rows * unit, self.gradient_checkpointing
        return Scorer(self._backbone, self._ranks, shared, temperature, *sizes)

    def _tensor(self, rows: Sequence[np.ndarray]) -> Tensor:
        """Something for each scored token of some samples, as a pass has them."""
        return torch.from_numpy(np.concatenate(rows)).to(self.device, torch.float32)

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

    def _fit(
        self,
        samples: Sequence[Sample],
        terms_of: Callable[[Sequence[int]], Terms],
        training: bool,
        unit: int = 1,
    ) -> dict[str, float]:
        """Learn rows of `unit` samples in steps, or only measure them. `terms_of` takes the
        positions of a step's samples.
        """
        self._check_tokens(sample.tokens for sample in samples)
        scorer, steps = self._scorer(unit), []
        if not training:
            terms, passes = (
                terms_of(range(len(samples))),
                scorer.reading(self._adapter.lora, samples),
            )
            with torch.no_grad():
                return self._summed([terms(scored, part) for part, scored in passes])
        for rows in self._minibatches(len(samples) // unit, self.batch_size):
            own = [unit * row + side for row in rows.tolist() for side in range(unit)]
            steps.append(self._update(scorer, [samples[i] for i in own], terms_of(own)))
        return mean_metrics(steps)

    def _trained(self) -> list[tuple[Trained, float]]:
        """Each network with its learning rate. The adapter is the first."""
        return [(self._adapter, self.lr)]

    def _update(self, scorer: Scorer, samples: Sequence[Sample], terms: Terms) -> dict[str, float]:
        """One optimiser step on the metric `loss`. Returns the metrics, summed over the passes."""
        adapter, trained, passes = self._adapter, self._trained(), []
        for network, _ in trained:
            network.zero_grad()  # an error may have cut the last step short
        seed = int(self.rng.integers(2**62)) if adapter.dropout else 0
        for part in scorer.passes(samples):
            offset = part.start << 20 if part else 0
            dropout = (adapter.dropout, seed + offset) if adapter.dropout else None
            with scorer.learning(
                adapter.lora, samples[part] if part else [IDLE], dropout
            ) as scored:
                passes += [terms(scored, part)] if part else []
                (passes[-1]["loss"] if part else 0 * scored.features.sum()).backward()
        metrics, factor = self._summed(passes), self._schedule_factor()
        norms = [self._placement.step(net, lr * factor, self.max_grad_norm) for net, lr in trained]
        return metrics | {"grad_norm": norms[0], "lr": self.lr * factor}

    def _schedule_factor(self) -> float:
        if not self.schedule_steps:
            return 1.0
        if self.updates == self.schedule_steps:
            _log.warning(
                "The schedule's %d steps are over, and lr stays at its last.", self.updates
            )
        return cosine_factor(self.updates, self.schedule_steps, self.warmup_proportion)

    def _summed(self, passes: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        """Over every process. Those must hold the same agent, or they would drift apart."""
        own = [{name: float(value.detach()) for name, value in terms.items()} for terms in passes]
        identity = (self._values, self._adapter.lora.rank, self.updates)
        parts = self._ranks.each((identity, own))
        if any(other != identity for other, _ in parts):
            raise UsageError(
                "The processes hold different agents. Each must select and mutate alike: give them "
                "the same fitness, and seed whatever else decides."
            )
        every = [terms for _, part in parts for terms in part]
        return {name: sum(terms[name] for terms in every) for name in every[0]}


def judge(agents: Sequence[LLMAlgorithm], gym: Gym, rows: Sequence[Row]) -> list[list[float]]:
    """Each agent's score on each row. It changes nothing, and draws nothing."""
    if (referee := gym._referee) is None:
        return [agent._judge(agent._batch_of(gym, rows)) for agent in agents]
    scores: list[list[float]] = [[] for _ in agents]
    voices = [agent._voice_in(referee) for agent in agents]
    for start in range(0, len(rows), _JUDGED_TOGETHER):
        players = [Player(voice, rows[start : start + _JUDGED_TOGETHER]) for voice in voices]
        for own, episodes in zip(scores, play(players, referee, agents[0]._ranks), strict=True):
            own += [sum(episode.rewards) for episode in episodes]
    return scores


def mean_metrics(steps: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Each number's mean over the steps that have it, and the last of anything else."""
    values = defaultdict(list)
    for step in steps:
        for name, value in step.items():
            values[name].append(value)
    return {k: sum(v) / len(v) if isinstance(v[-1], float) else v[-1] for k, v in values.items()}
