"""One vLLM engine, in the trainer's process, that generates for every member at once."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
import yaml

from agilerl.plugin_api import (
    Ranks,
    UsageError,
    import_extra,
    integer,
    number,
    refuse_unknown,
    truth,
)
from agilerl_llm.data.user_code import OwnGenerators
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.generation import Finished, GenerationRequest, TorchGenerator
from agilerl_llm.model.loading import default_dtype
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.origin import QUANTISATION
from agilerl_llm.model.peft import peft_config_of, save_adapter
from agilerl_llm.model.sampling import Completion

if TYPE_CHECKING:
    from vllm import LLM, CompletionOutput
    from vllm import SamplingParams as VLLMSamplingParams
    from vllm.lora.request import LoRARequest

__all__ = ["VLLMConfig"]

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""vLLM's choices for the largest rank."""
_DTYPES = {
    name: getattr(torch, name) for name in ("bfloat16", "float16", "half", "float32", "float")
}
_FIXED = {
    "enable_lora": True,
    "logprobs_mode": "processed_logprobs",  # by default they are taken before the temperature
    "generation_config": "vllm",
    "skip_tokenizer_init": True,
}
_CHECKED_TOKENS = 48
_EXACT_GAP, _ROUNDED_GAP = 0.02, 0.5
"""What the same weights may differ by in log-probability, in float32 and in half precision."""
_LEAST_EFFECT = 0.2
_STRENGTHS = 1e-3 * 2.0 ** np.arange(14)
Logprobs = Callable[[Lora | None, list[int]], np.ndarray]
"""With an adapter or none, of each token but the first."""


@dataclasses.dataclass
class VLLMConfig:
    """Keywords of `vllm.LLM`, where None leaves the choice to us or to it. Any others go in
    `engine_args`. With `sleep_mode`, the engine gives up its device memory while members learn.
    """

    tensor_parallel_size: int = 1
    gpu_memory_utilization: float = 0.3
    max_num_seqs: int = 8
    sleep_mode: bool = False
    _: dataclasses.KW_ONLY
    max_loras: int = 8
    max_lora_rank: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    enforce_eager: bool | None = None
    dtype: str | None = None
    quantization: str | None = None
    engine_args: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is not None and field.type in (int, int | None):
                setattr(self, name, integer(name, value))
            elif value is not None and field.type in (bool, bool | None):
                setattr(self, name, truth(name, value))
        share = number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 1)
        self.gpu_memory_utilization = share
        if not isinstance(self.engine_args, Mapping):
            raise UsageError(f"engine_args is a mapping, not {self.engine_args!r}.")
        if taken := sorted(self.engine_args.keys() & {*_FIXED, *vars(self), "enable_sleep_mode"}):
            raise UsageError(f"{taken[0]} cannot be among engine_args.")


def vllm_config_of(given: object) -> VLLMConfig:
    """From itself, or a mapping of its fields, or that mapping's YAML."""
    with contextlib.suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given or {}
    if isinstance(given, VLLMConfig):
        return dataclasses.replace(given)
    if not isinstance(given, Mapping):
        raise UsageError(f"vllm_config is a VLLMConfig or a mapping of its fields, not {given!r}.")
    refuse_unknown("field of VLLMConfig", given, vars(VLLMConfig()))
    return VLLMConfig(**given)


def engine_dtype(given: str | None, trained: torch.dtype, gpu: str | None) -> torch.dtype:
    """`gpu` is the usual type of a model there, if there is one. On a GPU, vLLM's kernels for LoRA
    take only half precision.
    """
    if given not in (None, "auto", *_DTYPES):
        raise UsageError(f"vLLM's dtype is bfloat16, float16 or float32, not {given!r}.")
    wanted = _DTYPES.get(str(given), trained)
    half = torch.bfloat16 if gpu == "bfloat16" else torch.float16
    if gpu is None or wanted in (half, torch.float16):
        return wanted
    if given in _DTYPES:
        raise UsageError(f"On this GPU vLLM cannot run adapters in {given}. Leave its dtype out.")
    return half


class _Prompt(NamedTuple):
    request: int
    """The index of the request that it belongs to."""
    tokens: list[int]
    limit: int
    seed: int | None


class VLLMEngine:
    """It starts when it is first used, large enough for all who have joined it by then."""

    _by_model: ClassVar[weakref.WeakKeyDictionary[Backbone, "VLLMEngine"]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, backbone: Backbone, config: VLLMConfig, ranks: Ranks) -> None:
        self._vllm = import_extra("vllm", "use_vllm", "vllm")
        if not backbone.name:
            raise UsageError("vLLM loads the model itself, so it needs one with a name or folder.")
        if ranks.count > 1 and ranks.count % config.tensor_parallel_size:
            raise UsageError(f"tensor_parallel_size must divide the {ranks.count} processes.")
        self.config, self._ranks = config, ranks
        self._backbone: Backbone = weakref.proxy(backbone)  # or neither would ever be freed
        gpu = default_dtype(torch.device("cuda")) if torch.cuda.is_available() else None
        self._dtype = engine_dtype(config.dtype, backbone.model.dtype, gpu)
        quantised = config.quantization or QUANTISATION in backbone.origin.settings
        self._same_weights = (
            not quantised and config.engine_args.get("kv_cache_dtype", "auto") == "auto"
        )
        self._verified: set[str] = set()
        self._rank, self._length = config.max_lora_rank or 0, 0.0
        self._llm: LLM = None
        self._adapters: dict[int, LoRARequest] = {}
        """vLLM's record of each by its checksum, from the least recently used."""
        self._numbers = itertools.count(1)

    @classmethod
    def join(
        cls, backbone: Backbone, config: VLLMConfig, ranks: Ranks, rank: int, length: int | None
    ) -> "VLLMEngine":
        """For a member with adapters of at most `rank`, and sequences of at most `length`."""
        if (engine := cls._by_model.get(backbone)) is None:
            engine = cls._by_model[backbone] = cls(backbone, config, ranks)
        if config != engine.config:
            raise UsageError("Agents on one model share one vLLM engine, and so one vllm_config.")
        if rank > (config.max_lora_rank or _RANKS[-1]):
            raise UsageError(
                f"The adapter can grow to rank {rank}, past vLLM's max_lora_rank. Lower max_rank."
            )
        wanted = max(engine._rank, rank), max(engine._length, length or np.inf)
        if engine._llm and wanted != (engine._rank, engine._length):
            raise UsageError("vLLM has started with a lower max_rank or max_model_len than this.")
        engine._rank, engine._length = wanted
        return engine

    def _start(self) -> None:
        options = {k: v for k, v in vars(self.config).items() if v is not None}
        options |= {"enable_sleep_mode": options.pop("sleep_mode"), **options.pop("engine_args")}
        options["max_lora_rank"] = next(rank for rank in _RANKS if rank >= self._rank)
        options["dtype"], backbone = str(self._dtype).removeprefix("torch."), self._backbone
        origin, whole = backbone.origin, self._length >= (backbone.context or np.inf)
        defaults = {
            "model": backbone.name,
            "revision": backbone.settings.get("revision"),
            "hf_token": backbone.settings.get("token"),
            "hf_overrides": origin.keywords,
            "trust_remote_code": backbone.settings.get("trust_remote_code", False),
            "language_model_only": True,
            # vLLM sets aside memory for one sequence of this length. -1 is as much as fits.
            "max_model_len": -1 if whole else int(self._length),
            "enable_prefix_caching": True,
        }
        if self._ranks.count > 1:  # each process is then one worker
            defaults["distributed_executor_backend"] = "external_launcher"
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        try:
            with OwnGenerators(0):  # it reseeds the global generators
                self._llm = self._vllm.LLM(**defaults | options | _FIXED)
        except (TypeError, ValueError) as error:
            raise UsageError(f"vLLM does not start with these settings: {error}") from error
        self._room: int = self._llm.llm_engine.model_config.max_model_len
        self._folder = tempfile.TemporaryDirectory(prefix="agilerl-adapters-")

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        if self._llm is None or self.config.sleep_mode:
            torch.cuda.empty_cache()  # vLLM cannot use what torch has set aside
        if self._llm is None:
            self._start()
        elif self.config.sleep_mode:
            self._llm.wake_up()
        try:
            yield
        finally:
            if self.config.sleep_mode:
                self._llm.sleep(level=1)  # level 2 would drop the weights

    def generate(
        self, requests: Sequence[GenerationRequest], finished: Finished | None = None
    ) -> list[list[Completion]]:
        backbone = self._backbone
        exact = self._same_weights and self._dtype == backbone.model.dtype
        if not exact and all(request.seeds is None for request in requests):
            # Scores are greedy, and must be those of the model that a champion is loaded on.
            with (trainer := TorchGenerator(backbone)).ready():
                return trainer.generate(requests, finished)
        for request in requests:
            if (layers := repr(request.lora.groups)) not in self._verified:
                limits = self._room - 1, self._same_weights, exact and backbone.full_precision
                verify_engine(backbone, self._ranks, request.lora, self._logprobs, *limits)
                self._verified.add(layers)
        rows = [
            _Prompt(i, prompt.tolist(), limit, None if request.seeds is None else request.seeds[j])
            for i, request in enumerate(requests)
            for j, (prompt, limit) in enumerate(zip(request.prompts, request.limits, strict=True))
        ]
        # Processes that share the engine's tensors must all give it the same rows.
        size = min(self.config.tensor_parallel_size, self._ranks.count)
        first, rank = self._ranks.index // size * size, self._ranks.index % size
        parts = self._ranks.each(rows)[first : first + size] if size > 1 else [rows]
        outputs = self._run(requests, list(itertools.chain(*parts)))
        completions: list[list[Completion]] = [[] for _ in requests]
        for row, output in zip(rows, outputs[sum(map(len, parts[:rank])) :], strict=False):
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = np.array([step[token].logprob for token, step in pairs], np.float32)
            completions[row.request].append(
                Completion(np.array(output.token_ids, np.int64), logprobs)
            )
        for index, found in enumerate(completions):
            if finished and found:
                finished(index, dict(enumerate(found)))
        return completions

    def _run(
        self, requests: Sequence[GenerationRequest], rows: Sequence[_Prompt]
    ) -> list["CompletionOutput"]:
        if not rows:
            return []
        self._check_room(max(len(row.tokens) for row in rows))
        adapters = [self._adapter(request.lora) for request in requests]
        results = self._llm.generate(
            [{"prompt_token_ids": row.tokens} for row in rows],
            [self._sampling(requests[row.request], row.limit, row.seed) for row in rows],
            lora_request=[adapters[row.request] for row in rows],
            use_tqdm=False,
        )
        while len(self._adapters) > max(self.config.max_loras, len(requests)):
            oldest = self._adapters.pop(next(iter(self._adapters)))
            self._llm.llm_engine.remove_lora(oldest.lora_int_id)
            shutil.rmtree(oldest.lora_path, ignore_errors=True)
        outputs = [result.outputs[0] for result in results]
        for row, output in zip(rows, outputs, strict=True):
            if output.finish_reason == "length" and len(output.token_ids) < row.limit:
                self._check_room(len(row.tokens) + len(output.token_ids))
        return outputs

    def _check_room(self, length: int) -> None:
        if length >= self._room:
            raise UsageError(
                f"A sequence needs more than the {self._room:,} tokens that vLLM has room for. "
                "Raise gpu_memory_utilization in vllm_config, or cut sequences with max_model_len."
            )

    def _logprobs(self, lora: Lora | None, tokens: list[int]) -> np.ndarray:
        """Of each token but the first."""
        settings = self._vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        (result,) = self._llm.generate(
            [{"prompt_token_ids": tokens}],
            settings,
            lora_request=lora and self._adapter(lora),
            use_tqdm=False,
        )
        pairs = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
        return np.array([step[token].logprob for token, step in pairs])

    def _adapter(self, lora: Lora) -> "LoRARequest":
        """New weights get a new name and number. The prefix cache knows adapters only by name."""
        from vllm.lora.request import LoRARequest

        adapter, backbone = self._adapters.pop(lora.checksum, None), self._backbone
        if adapter is None or not Path(adapter.lora_path, "adapter_model.safetensors").exists():
            number = next(self._numbers)
            folder = Path(self._folder.name, str(number))
            config = peft_config_of(backbone.model, lora, 0.0)
            save_adapter(folder, lora, config, backbone.origin.checkpoint_name)
            adapter = LoRARequest(f"adapter-{number}", number, str(folder))
        self._adapters[lora.checksum] = adapter
        return adapter

    def _sampling(
        self, request: GenerationRequest, limit: int, seed: int | None
    ) -> "VLLMSamplingParams":
        settings = request.sampling
        return self._vllm.SamplingParams(
            temperature=0 if seed is None else settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p,
            min_p=settings.min_p,
            repetition_penalty=settings.repetition_penalty,
            seed=seed,
            max_tokens=limit,
            min_tokens=min(settings.min_tokens, limit),
            stop_token_ids=sorted(settings.end_tokens),
            logprobs=0,
            detokenize=False,
        )


def verify_engine(
    backbone: Backbone,
    ranks: Ranks,
    like: Lora,
    engine_logprobs: Logprobs,
    room: int,
    same_weights: bool,
    exact: bool,
) -> None:
    """Refuse an engine that has another model than the trainer, or does not apply an adapter.

    vLLM silently skips an adapter's layers where it does not know their names. The check uses a
    random adapter on the layers of `like`. `exact` says that both models are in float32.
    """
    tokens = (
        np.random.default_rng(0)
        .integers(backbone.vocabulary, size=min(_CHECKED_TOKENS, room))
        .tolist()
    )

    @torch.no_grad()
    def trainer_logprobs(lora: Lora | None) -> np.ndarray:
        ids = torch.tensor([tokens], device=backbone.device)
        with backbone.with_adapter(lora):
            logits = backbone.logits(backbone.features(ids, torch.ones_like(ids))[0, :-1])
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu().numpy()

    def noticeable(strength: float) -> bool:
        effect = _gap(trainer_logprobs(_random_lora(like, strength)), bare)
        return effect >= max(_LEAST_EFFECT, 8 * noise * same_weights)

    engine_bare = engine_logprobs(None, tokens)
    with backbone.gathered():
        bare = trainer_logprobs(None)
        noise = _gap(engine_bare, bare)
        if same_weights and not noise <= (_EXACT_GAP if exact else _ROUNDED_GAP):
            raise UsageError(
                f"The model that vLLM loads from {backbone.name} is not the one that trains: their "
                f"log-probabilities differ by {noise:.2g}. Save the model as it is to a folder and "
                "give that, or leave out use_vllm."
            )
        strength = ranks.on_main(lambda: next(filter(noticeable, _STRENGTHS), _STRENGTHS[-1]))
        adapted = trainer_logprobs(trial := _random_lora(like, strength))
    found, effect = engine_logprobs(trial, tokens), _gap(adapted, bare)
    ignored = not _gap(found, engine_bare) >= effect / 4
    if ignored or (same_weights and not _gap(found, adapted) <= effect / 5 + 2 * noise):
        raise UsageError(
            f"vLLM {'ignores' if ignored else 'applies only a part of'} an adapter on this "
            f"{type(backbone.model).__name__}, so members would not generate with what they learn. "
            "Choose other target_modules, or leave out use_vllm."
        )


def _random_lora(like: Lora, strength: float) -> Lora:
    """It adds noise of that size, relative to each layer's input."""
    generator = torch.Generator().manual_seed(0)
    down, up = (
        [(torch.randn(t.shape, generator=generator) / t.shape[-1] ** 0.5).to(t) for t in part]
        for part in (like.down, like.up)
    )
    return Lora(like.groups, down, [float(strength) * tensor for tensor in up], 1.0)


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())
