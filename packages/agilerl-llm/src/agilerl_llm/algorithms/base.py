"""What every language algorithm is: a LoRA adapter on a shared model, and how it takes a step."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from peft import LoraConfig, PeftModel
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from agilerl.plugin_api import (
    EvolvableAlgorithm,
    Hyperparameter,
    Ranks,
    RLParameter,
    UsageError,
    refuse_unknown,
)
from agilerl.protocols import Algorithm, Score, State
from agilerl_llm.algorithms.export import save_merged_model, save_peft_folder
from agilerl_llm.algorithms.processor import TextProcessor, TokenizerSource, several_prompts
from agilerl_llm.algorithms.rollout import RolloutRequest, Sampler, collect_rollouts
from agilerl_llm.backends.backend import BACKEND_KEYWORDS, Backend
from agilerl_llm.backends.fsdp import FSDPShards
from agilerl_llm.backends.liger import Liger
from agilerl_llm.backends.vllm import VLLMConfig
from agilerl_llm.batch import DatasetBatch, Sample, Tokens
from agilerl_llm.data.episodes import PromptEpisode, ToolUse
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.loaders import DataLoader
from agilerl_llm.data.rows import Row
from agilerl_llm.data.tools import Toolbox
from agilerl_llm.model.generation import GenerationRequest, Generator, LogitBias
from agilerl_llm.model.loading import AGENT_FILE, ModelSource, PathLike, locate, model_settings
from agilerl_llm.model.lora import Lora, merge_lora
from agilerl_llm.model.memory import pass_bytes
from agilerl_llm.model.networks import Adapter, TrainableModule
from agilerl_llm.model.origin import QUANTISATION, settings_to_reopen
from agilerl_llm.model.peft import as_peft_model, is_unmerged
from agilerl_llm.model.sampling import SamplingParams
from agilerl_llm.model.scoring import DUMMY_SAMPLE, ForwardPass, Scorer

if TYPE_CHECKING:
    from accelerate import Accelerator

_log = logging.getLogger("agilerl")
_DEFAULT_OUTPUT_TOKENS = 256
_EVALUATED_AT_ONCE = 128
_Rate = TypeVar("_Rate", float, RLParameter)
_T = TypeVar("_T")
LossFn = Callable[[ForwardPass, slice], Mapping[str, Tensor]]
"""From a micro-batch's output, and its slice of the step's samples, to its share of each metric.
The metric `loss` is lowered.
"""


@dataclass(frozen=True)
class TrainResult:
    """Of one member on one batch."""

    metrics: Mapping[str, object]
    returns: np.ndarray | None = None
    """Of its episodes, if it generated any."""


class LLMAlgorithm(EvolvableAlgorithm):
    """A LoRA adapter on a frozen model, given by `model_name` or as `actor_network`.

    Agents on the same model share it. One that comes with an adapter starts from that adapter, and
    keeps a copy as its reference. `model_config` holds keywords of `from_pretrained`. With
    `lora_config=False` it trains a copy of all the weights.
    """

    schedule = (4096, 64)
    loaders: ClassVar[tuple[type[DataLoader], ...]]
    """Those that it learns from."""
    on_policy: ClassVar[bool] = False
    """Whether it learns from its own completions."""

    try_first = ("lr",)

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
        None, "If unset, where a pass would keep too much.", kind=bool
    )
    pass_memory = Hyperparameter[float | None](
        None, "GiB that a pass may keep. If unset, 1 on a CPU and else 2.", above=0
    )
    reduce_memory_peak = Hyperparameter(False, "Take one prompt or completion at a time.")
    share_prompts = Hyperparameter(True, "Compute each prefix once, if the model allows.")

    def __init__(
        self,
        *,
        model_name: PathLike | None = None,
        actor_network: ModelSource | None = None,
        model_config: Mapping[str, object] | None = None,
        tokenizer: TokenizerSource | None = None,
        lora_config: LoraConfig | Mapping[str, object] | bool | None = None,
        net_config: Mapping[str, object] | None = None,
        device: str | torch.device | None = None,
        accelerator: "Accelerator | None" = None,
        use_vllm: bool = False,
        vllm_config: VLLMConfig | Mapping[str, object] | None = None,
        use_liger_loss: bool = False,
        fsdp: bool = False,
        seed: int | None = 42,
        **options: Any,
    ) -> None:
        backend = self.backend = Backend(accelerator, use_vllm, vllm_config, use_liger_loss, fsdp)
        if backend.vllm and not self.on_policy:
            raise UsageError(
                f"{self.algo} generates nothing to learn from, so it takes no use_vllm."
            )
        backend.require_libraries()
        model = model_name if actor_network is None else actor_network
        if model is None:
            raise UsageError(f"{self.algo} needs a model: give model_name or actor_network.")
        seed = self.ranks.on_main(lambda: int(torch.randint(2**31, ())) if seed is None else seed)
        device = backend.choose_device(device, model, quiet=bool(options.get("index")))
        super().__init__(device=device, seed=seed, **options)
        if self.warmup_proportion and self.schedule_steps is None:
            raise UsageError("warmup_proportion is a share of schedule_steps, which is not set.")

        wanted: dict[str, object] = dict.fromkeys(("use_dora", "modules_to_save"))
        for source in (getattr(lora_config, "__dict__", lora_config), net_config):
            wanted |= source if isinstance(source, Mapping) else {}
        is_quantised = QUANTISATION in model_settings(model_config)
        backend.check(
            lora_config is False,
            bool(wanted["use_dora"]),
            bool(wanted["modules_to_save"]),
            is_quantised,
        )
        loaded = backend.load(model, model_config, self.device, full=lora_config is False)
        self.backbone = loaded.backbone
        self.adapter, self.initial_lora = loaded.new_adapter(lora_config, net_config, self.rng)
        lora = self.adapter.lora  # which may have come with the model
        is_quantised = getattr(self.backbone.model, "is_quantized", False)
        backend.check(lora.is_full, bool(lora.magnitudes), bool(lora.replaced), is_quantised)
        if self.adapter.lora.is_full and not options.keys() & {"lr", "lr_actor"}:
            self.lr = for_all_weights(self.lr)
            for name in {"lr", "lr_actor"} & self.hp_config.keys():
                if options.get("hp_config") is None and isinstance(
                    own := self.hp_config[name], RLParameter
                ):
                    self.hp_config = {**self.hp_config, name: for_all_weights(own)}
        self.reference_lora = self.initial_lora
        """Both are frozen. None is the bare model."""
        self.reference_epoch = 0
        self.data_fingerprint: str | None = None
        self.data_position = 0
        """The data that a loop last trained it on, and how many of its rows were served."""
        self.processor = TextProcessor(loaded, tokenizer)
        self._end_tokens = sorted(self.backbone.end_tokens)
        self._peft_view: tuple[object, PeftModel] | None = None
        self.build_networks()
        self.liger = Liger(self.backbone) if backend.use_liger else None
        self.generator()  # so that vLLM starts large enough for this agent

    def build_networks(self) -> None:
        """Add any networks beside the adapter."""

    def networks(self) -> dict[str, nn.Module]:
        return {name: network for name, (network, _) in self.trainable().items()}

    def trainable(self) -> dict[str, tuple[TrainableModule, float]]:
        """Each network with its learning rate."""
        return {"adapter": (self.adapter, self.lr)}

    def is_finite(self) -> bool:
        return all(network.is_finite() for network, _ in self.trainable().values())

    @property
    def updates(self) -> int:
        return self.adapter.updates

    @property
    def ranks(self) -> Ranks:
        return self.backend.ranks

    @property
    def _shards(self) -> FSDPShards | None:
        """If this process has only some rows of the agent's own weights."""
        shards = self.backbone.shards
        return shards if isinstance(shards, FSDPShards) and shards.base else None

    @property
    def is_sharded(self) -> bool:
        return self._shards is not None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The one that it was given or trained with, or else the model's."""
        return self.processor.tokenizer

    @property
    def actor(self) -> PeftModel:
        """A `PeftModel` on this agent's live weights, until its rank changes or it loads others.
        In full fine-tuning it is a plain model with the present weights.
        """
        adapter, view = self.adapter, self._peft_view
        if adapter.lora.is_full:
            return merge_lora(self.backbone.whole_model(), adapter.lora)
        identity = [(p.data_ptr(), p.shape) for p in adapter.parameters()]
        if view is None or view[0] != identity or not is_unmerged(view[1]):
            model = as_peft_model(self.backbone.whole_model(), adapter.lora, adapter.dropout)
            view = self._peft_view = (identity, model)
        return view[1]

    # Generating

    def act(
        self,
        observation: object,
        *,
        tools: Sequence[Mapping[str, object] | Callable[..., object]] | None = None,
        chat_template_kwargs: Mapping[str, object] | None = None,
    ) -> str | list[str]:
        """The greedy answer to text or a list of messages, formatted as in training. A list of
        either gets a list of answers. The keywords are as the columns of those names, and default
        to what all training rows had there. If `tools` are functions, its calls of them are made,
        and the answer is its last turn.
        """
        format, several = self.processor.format(), several_prompts(observation)
        sampler = self.sampler(format)
        given = [observation] if several is None else several
        toolbox = (
            Toolbox(tools) if isinstance(tools, Sequence) and any(map(callable, tools)) else None
        )
        rows = self.processor.rows(
            format, given, toolbox.schemas if toolbox else tools, chat_template_kwargs
        )
        self.check_prompts(sampler, prompts := [row.prompt for row in rows])
        if toolbox:
            use = ToolUse(toolbox, format, None)
            answers = [sampler.converse(PromptEpisode(row, format, use)) for row in rows]
            return answers[0] if several is None else answers
        completions = [completion.tokens for completion in sampler.generate(prompts)]
        ends, limit = sampler.settings.sampling.end_tokens, _DEFAULT_OUTPUT_TOKENS
        cut = any(len(tokens) == limit and tokens[-1] not in ends for tokens in completions)
        if cut and not self.max_output_tokens:
            _log.warning("An answer was cut at %d tokens. Set max_output_tokens.", limit)
        answers = list(map(format.decode, completions))
        return answers[0] if several is None else answers

    def sampling_params(self, end_tokens: set[int]) -> SamplingParams:
        return SamplingParams(end_tokens)

    def logit_bias(self) -> LogitBias | None:
        return None

    def generator(self) -> Generator:
        return self.backend.generator(self.backbone, self.adapter.max_rank, self.max_length())

    def sampler(self, format: ChatFormat | int | None, max_length: int | None = None) -> Sampler:
        """For prompts that have no format, an end token may be given instead."""
        ends = set(self._end_tokens)
        if isinstance(format, ChatFormat):
            format.model_ends |= ends
            ends |= format.ends
        elif format is not None:
            ends.add(format)
        settings = GenerationRequest(
            self.adapter.lora,
            self.sampling_params(ends),
            share_prefixes=self.share_prompts,
            cache_bytes=pass_bytes(self.pass_memory, self.device),
            one_at_a_time=self.reduce_memory_peak,
            logit_bias=self.logit_bias(),
        )
        return Sampler(self.generator(), settings, self.output_limit(), self.max_length(max_length))

    def max_length(self, other: int | None = None) -> int | None:
        """The tightest limit on prompt and completion together."""
        return min(filter(None, (self.max_model_len, self.backbone.context, other)), default=None)

    def output_limit(self) -> int:
        return self.max_output_tokens or self.max_model_len or _DEFAULT_OUTPUT_TOKENS

    def check_prompts(self, sampler: Sampler, prompts: Sequence[Tokens]) -> None:
        self.backbone.check_tokens(prompts)
        for i, prompt in enumerate(prompts, 1):
            sampler.check(prompt, f"Prompt {i}")

    # Learning

    @classmethod
    def train_together(
        cls, agents: Sequence[Self], data: DataLoader, batches: Sequence[Sequence[Row]]
    ) -> list[TrainResult]:
        """Train each agent on its batch of rows. One call lets vLLM generate for them all."""
        raise NotImplementedError

    def score(self, batch: DatasetBatch) -> list[float]:
        """For each row of data that has no `scoring_env`."""
        raise NotImplementedError

    def rows_per_step(self) -> int:
        return self.batch_size

    def check_loader(self, data: object, *others: type[DataLoader]) -> None:
        if not isinstance(data, (*self.loaders, *others)):
            names = " or a ".join(kind.public_name for kind in self.loaders)
            raise UsageError(f"{self.algo} needs a {names}, not {type(data).__name__}.")

    def set_reference_policy(self, reference_update_tracker: int | None = None) -> None:
        """Make the present policy the reference. Given a count of epochs, only when that grows."""
        if reference_update_tracker is None or reference_update_tracker > self.reference_epoch:
            self.reference_lora = self.adapter.lora.frozen()
            self.reference_epoch = reference_update_tracker or self.reference_epoch

    def is_at_reference(self) -> bool:
        """If so, a training pass gives the reference's log-probabilities too."""
        return not self.adapter.dropout and self.adapter.lora.equals(self.reference_lora)

    def scorer(self, samples_per_row: int = 1, temperature: float = 1.0) -> Scorer:
        rows = self.micro_batch_size_per_gpu or (1 if self.reduce_memory_peak else None)
        return Scorer(
            self.backbone,
            self.ranks,
            share_prefixes=self.share_prompts and self.backbone.shares_prefixes,
            temperature=temperature,
            samples_per_row=samples_per_row,
            samples_per_pass=rows and rows * samples_per_row,
            recompute=self.gradient_checkpointing,
            kept_bytes=pass_bytes(self.pass_memory, self.device),
        )

    def minibatches(self, count: int, block: int = 1) -> Iterator[np.ndarray]:
        """Indices of rows, in order at first. Later epochs shuffle them in whole blocks."""
        order, size = np.arange(count), self.batch_size
        for epoch in range(self.update_epochs):
            if epoch and count > size:
                order = self.rng.permutation(order.reshape(-1, block)).ravel()
            yield from np.split(order, range(size, count, size))

    def optimizer_step(
        self, scorer: Scorer, samples: Sequence[Sample], loss_fn: LossFn
    ) -> dict[str, float]:
        """Accumulate the gradient over micro-batches, and step. Returns the summed metrics."""
        adapter, trainable, parts = self.adapter, self.trainable().values(), []
        for network, _ in trainable:
            network.zero_grad()  # an error may have cut the last step short
        seed = int(self.rng.integers(2**62)) if adapter.dropout else 0
        for part in scorer.micro_batches(samples):
            offset = part.start << 20 if part else 0
            dropout = (adapter.dropout, seed + offset) if adapter.dropout else None
            micro_batch = samples[part] if part else [DUMMY_SAMPLE]
            with scorer.forward_with_grad(adapter.lora, micro_batch, dropout) as output:
                parts += [loss_fn(output, part)] if part else []
                (parts[-1]["loss"] if part else 0 * output.logprobs.sum()).backward()
        metrics, factor = self.sum_metrics(parts), self._lr_factor()
        norms = [self.backend.step(net, lr * factor, self.max_grad_norm) for net, lr in trainable]
        return metrics | {"grad_norm": norms[0], "lr": self.lr * factor}

    def _lr_factor(self) -> float:
        """A linear warm-up, then a cosine decay. It is never zero."""
        if not (steps := self.schedule_steps):
            return 1.0
        if self.updates == steps:
            _log.warning("The schedule's %d steps are over, and lr stays at its last.", steps)
        warmup, step = int(steps * self.warmup_proportion), min(self.updates, steps - 1)
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2

    def sum_metrics(self, parts: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
        """Over every process's micro-batches. They must all hold the same agent."""
        local = [{name: float(value.detach()) for name, value in part.items()} for part in parts]
        identity = (self.hyperparameters(), self.adapter.lora.rank, self.updates)
        gathered = self.ranks.each((identity, local))
        if any(other != identity for other, _ in gathered):
            raise UsageError(
                "The processes hold different agents. Each must select and mutate alike: give them "
                "the same fitness, and seed whatever else decides."
            )
        every = [part for _, found in gathered for part in found]
        return {name: sum(part[name] for part in every) for name in every[0]}

    # Saving

    def state_dict(self) -> State:
        """Its moments and references are shared, not copied. Nothing ever writes to those."""
        state = super().state_dict() | {
            **self.processor.state_dict(),
            "model": self.backbone.identity() | {"ends": list(self._end_tokens)},
            "adapter": self.adapter.state(),
            "start": self.initial_lora and self.initial_lora.state(),
            "reference": self.reference_lora and self.reference_lora.state(),
            "reference_pass": self.reference_epoch,
            "place": [self.data_fingerprint, self.data_position],
        }
        return self._shards.as_shards(state) if self._shards else state

    def load_state_dict(self, state: State) -> None:
        if state["algo"] == self.algo:
            self.backbone.check_identity(state["model"])
        super().load_state_dict(state)
        state = self._shards.own_rows(state) if self._shards else state
        self.processor.load_state_dict(state)
        self.adapter, self._peft_view = Adapter.from_state(state["adapter"], self.device), None
        self.initial_lora, self.reference_lora = (
            state[name] and Lora.from_state(state[name], self.device)
            for name in ("start", "reference")
        )
        self.reference_epoch = state["reference_pass"]
        self.data_fingerprint, self.data_position = state["place"]
        self._end_tokens = list(state["model"].get("ends", self._end_tokens))

    def blank(self) -> Self:
        twin = copy.copy(self)
        mutable = list | dict | set | TextProcessor
        copies = {k: copy.copy(v) for k, v in vars(self).items() if isinstance(v, mutable)}
        vars(twin).update(copies, rng=copy.deepcopy(self.rng))
        return twin

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: Any) -> Self:
        known = ("model", "actor_network", "model_config", "tokenizer", *BACKEND_KEYWORDS)
        refuse_unknown("keyword", objects, known)
        model = objects.pop("model", None)
        model = objects.pop("actor_network", model)
        if not isinstance(model, nn.Module):
            if not (model := model or state["model"]["name"]):
                raise UsageError(
                    "This agent's model is a Python object, which is not stored as data. Pass it "
                    "again, as model=..."
                )
            given = model_settings(objects.get("model_config"))
            if "changes" not in state["model"] and str(device) == "cpu":  # as format 1 had it
                given = {"dtype": state["model"]["settings"].get("dtype", "float32")} | given
            objects["model_config"] = settings_to_reopen(locate(model), state["model"], given)
        if not state["adapter"]["lora"]["groups"]:
            objects["lora_config"] = False
        return cls(actor_network=model, device=device, **objects)

    def save_checkpoint(self, path: PathLike, weights_only: bool = False) -> None:
        """`path` becomes a folder: `agent.safetensors`, and any `adapter/` in peft's format.

        `weights_only` leaves out the optimiser, which starts anew after loading.
        """
        saved, file = self, _agent_file(path)
        if file.parent.is_file():
            raise UsageError(f"A language agent is saved as a folder, but {path} is a file.")
        if weights_only:
            saved = self.clone()
            for network, _ in saved.trainable().values():
                network.moments = []
        if self._shards:
            with self.ranks.gathered(saved.state_dict(), file.parent) as state:
                self.ranks.on_main(lambda: self.write_state(state, file))
        else:
            EvolvableAlgorithm.save_checkpoint(saved, file)
        if self.adapter.lora.is_full:
            for name in ("adapter_config.json", "adapter_model.safetensors"):  # an earlier agent's
                (file.with_name("adapter") / name).unlink(missing_ok=True)
            return
        generation = self._generation_config(self.processor.end_tokens)
        folder = file.with_name("adapter")
        save_peft_folder(folder, self.backbone, self.adapter, self.processor, generation)

    def load_checkpoint(self, path: PathLike) -> None:
        super().load_checkpoint(_agent_file(path))

    @classmethod
    def load(cls, path: PathLike, device: str | torch.device = "cpu", **objects: object) -> Self:
        """A `model` or `tokenizer` that has no name, or has moved, is passed again."""
        return super().load(_agent_file(path), device, **objects)

    def export_merged(self, folder: PathLike) -> None:
        """Write a plain model of transformers, with its tokenizer, that answers as `act` does."""
        parts = self.backbone, self.adapter.lora, self.processor
        save_merged_model(Path(folder).expanduser(), *parts, self._generation_config)

    def _generation_config(self, end_tokens: Iterable[int]) -> GenerationConfig:
        """Under which transformers answers as `act` does. The model's own would sample."""
        sampling = self.sampling_params({*self._end_tokens, *end_tokens})
        defaults, limit = self.backbone.model.generation_config, self.max_output_tokens
        if self.on_policy and not self.max_model_len:  # its score rests on the default limit too
            limit = self.output_limit()
        return GenerationConfig(
            do_sample=False,
            bos_token_id=defaults.bos_token_id,
            eos_token_id=sorted(sampling.end_tokens) or None,
            pad_token_id=defaults.pad_token_id,
            repetition_penalty=sampling.repetition_penalty,
            min_new_tokens=sampling.min_tokens or None,
            max_new_tokens=limit,
            max_length=None if limit else self.max_length(),
        )

    def clean_up(self) -> None:
        """Drop what can be derived again. The model itself goes with the last agent on it."""
        self._peft_view = None
        self.backbone.logprob_cache.clear()
        super().clean_up()


def for_all_weights(lr: _Rate) -> _Rate:
    """From LoRA's step size, or its range. Full fine-tuning does best with about a tenth."""
    if isinstance(lr, RLParameter):
        return replace(lr, min=for_all_weights(lr.min), max=for_all_weights(lr.max))
    return float(f"{lr / 10:g}")


def evaluate_agents(
    agents: Sequence[LLMAlgorithm], data: DataLoader, rows: Sequence[Row]
) -> list[list[float]]:
    """Each agent's score on each row. It changes nothing, and draws no random number."""
    if (env := data.scoring_env) is None:
        return [agent.score(data.batch(rows, agent.max_length())) for agent in agents]
    scores: list[list[float]] = [[] for _ in agents]
    samplers = [agent.sampler(env.format, env.max_context_length) for agent in agents]
    for start in range(0, len(rows), _EVALUATED_AT_ONCE):
        requests = [RolloutRequest(s, rows[start : start + _EVALUATED_AT_ONCE]) for s in samplers]
        rollouts = collect_rollouts(requests, env, agents[0].ranks)
        for returns, trajectories in zip(scores, rollouts, strict=True):
            returns += [
                Score(sum(t.rewards), t.judgement.parts if t.judgement else None)
                for t in trajectories
            ]
    return scores


def mean_metrics(steps: Iterable[Mapping[str, _T]]) -> dict[str, _T | float]:
    """Each number's mean over the steps that have it, and the last of anything else."""
    columns = defaultdict(list)
    for step in steps:
        for name, value in step.items():
            columns[name].append(value)
    means = dict[str, _T | float]()
    for name, values in columns.items():
        numbers = [value for value in values if isinstance(value, float)]
        means[name] = sum(numbers) / len(numbers) if numbers else values[-1]
    return means


def export_merged(agent: Algorithm, folder: PathLike) -> None:
    if not isinstance(agent, LLMAlgorithm):
        raise UsageError(f"Only a language agent can be merged, and this is a {agent.algo}.")
    agent.export_merged(folder)


def _agent_file(path: PathLike) -> Path:
    path = Path(path).expanduser()
    return path if path.name == AGENT_FILE else path / AGENT_FILE
