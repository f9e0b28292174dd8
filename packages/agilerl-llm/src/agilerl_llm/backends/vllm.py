"""One vLLM engine, in the trainer's process, that generates for every member at once."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from agilerl_llm.backends.vllm_proof import prove
from agilerl_llm.data.isolation import own_randomness
from agilerl_llm.model import peft as _peft
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.generation import OwnGenerator, Request
from agilerl_llm.model.loading import usual_dtype
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.origin import QUANTISATION
from agilerl_llm.model.sampling import Completion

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
    engine_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)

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


def vllm_config_of(given: Any) -> VLLMConfig:
    """From itself, or a mapping of its fields, or that mapping's YAML."""
    with contextlib.suppress(yaml.YAMLError):
        given = yaml.safe_load(given) if isinstance(given, str) else given or {}
    if isinstance(given, VLLMConfig):
        return dataclasses.replace(given)
    if not isinstance(given, Mapping):
        raise UsageError(f"vllm_config is a VLLMConfig or a mapping of its fields, not {given!r}.")
    refuse_unknown("field of VLLMConfig", given, vars(VLLMConfig()))
    return VLLMConfig(**given)


def engine_dtype(given: str | None, own: torch.dtype, gpu: str | None) -> torch.dtype:
    """`gpu` is the usual type of a model there, if there is one. On a GPU, vLLM's kernels for LoRA
    take only half precision.
    """
    if given not in (None, "auto", *_DTYPES):
        raise UsageError(f"vLLM's dtype is bfloat16, float16 or float32, not {given!r}.")
    wanted = _DTYPES.get(str(given), own)
    half = torch.bfloat16 if gpu == "bfloat16" else torch.float16
    if gpu is None or wanted in (half, torch.float16):
        return wanted
    if given in _DTYPES:
        raise UsageError(f"On this GPU vLLM cannot run adapters in {given}. Leave its dtype out.")
    return half


class Engine:
    """It starts when it is first used, large enough for all who have joined it by then."""

    def __init__(self, backbone: Backbone, config: VLLMConfig, ranks: Ranks) -> None:
        self._vllm = import_extra("vllm", "use_vllm", "vllm")
        if not backbone.name:
            raise UsageError("vLLM loads the model itself, so it needs one with a name or folder.")
        if ranks.count > 1 and ranks.count % config.tensor_parallel_size:
            raise UsageError(f"tensor_parallel_size must divide the {ranks.count} processes.")
        self.config, self._ranks = config, ranks
        self._backbone: Backbone = weakref.proxy(backbone)  # which holds this engine
        gpu = usual_dtype(torch.device("cuda")) if torch.cuda.is_available() else None
        self._dtype = engine_dtype(config.dtype, backbone.model.dtype, gpu)
        quantised = config.quantization or QUANTISATION in backbone.origin.settings
        self._alike = not quantised and config.engine_args.get("kv_cache_dtype", "auto") == "auto"
        """Whether both have the same weights."""
        self._proven: set[str] = set()
        self._rank, self._length = config.max_lora_rank or 0, 0.0
        self._llm: Any = None
        self._adapters: dict[int, Any] = {}
        """vLLM's record of each by its checksum, from the least recently used."""
        self._numbers = itertools.count(1)

    @classmethod
    def join(
        cls, backbone: Backbone, config: VLLMConfig, ranks: Ranks, rank: int, length: int | None
    ) -> "Engine":
        """For a member with adapters of at most `rank`, and sequences of at most `length`."""
        engine = backbone.engine = backbone.engine or cls(backbone, config, ranks)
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
        ours = {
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
            ours["distributed_executor_backend"] = "external_launcher"
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        try:
            with own_randomness(0):  # it reseeds the global generators
                self._llm = self._vllm.LLM(**ours | options | _FIXED)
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

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        backbone = self._backbone
        exact = self._alike and self._dtype == backbone.model.dtype
        if not exact and all(request.seeds is None for request in requests):
            # Scores are greedy, and must be those of the model that a champion is loaded on.
            with (own := OwnGenerator(backbone)).ready():
                return own.generate(requests)
        for request in requests:
            if (layers := repr(request.lora.groups)) not in self._proven:
                limits = self._room - 1, self._alike, exact and backbone.precise
                prove(backbone, self._ranks, request.lora, self._logprobs, *limits)
                self._proven.add(layers)
        rows = [
            (i, prompt.tolist(), limit, None if request.seeds is None else request.seeds[j])
            for i, request in enumerate(requests)
            for j, (prompt, limit) in enumerate(zip(request.prompts, request.limits, strict=True))
        ]
        # Processes that share the engine's tensors must all give it the same rows.
        size = min(self.config.tensor_parallel_size, self._ranks.count)
        first, place = self._ranks.index // size * size, self._ranks.index % size
        parts = self._ranks.each(rows)[first : first + size] if size > 1 else [rows]
        outputs = self._run(requests, list(itertools.chain(*parts)))
        completions: list[list[Completion]] = [[] for _ in requests]
        for (i, *_), output in zip(rows, outputs[sum(map(len, parts[:place])) :], strict=False):
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            logprobs = np.array([step[token].logprob for token, step in pairs], np.float32)
            completions[i].append(Completion(np.array(output.token_ids, np.int64), logprobs))
        return completions

    def _run(self, requests: Sequence[Request], rows: Sequence[Any]) -> list[Any]:
        if not rows:
            return []
        self._check_room(max(len(prompt) for _, prompt, _, _ in rows))
        adapters = [self._adapter(request.lora) for request in requests]
        results = self._llm.generate(
            [{"prompt_token_ids": prompt} for _, prompt, _, _ in rows],
            [self._sampling(requests[i], limit, seed) for i, _, limit, seed in rows],
            lora_request=[adapters[i] for i, *_ in rows],
            use_tqdm=False,
        )
        while len(self._adapters) > max(self.config.max_loras, len(requests)):
            oldest = self._adapters.pop(next(iter(self._adapters)))
            self._llm.llm_engine.remove_lora(oldest.lora_int_id)
            shutil.rmtree(oldest.lora_path, ignore_errors=True)
        outputs = [result.outputs[0] for result in results]
        for (_, prompt, limit, _), output in zip(rows, outputs, strict=True):
            if output.finish_reason == "length" and len(output.token_ids) < limit:
                self._check_room(len(prompt) + len(output.token_ids))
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

    def _adapter(self, lora: Lora) -> Any:
        """New weights get a new name and number. The prefix cache knows adapters only by name."""
        from vllm.lora.request import LoRARequest

        adapter, backbone = self._adapters.pop(lora.checksum, None), self._backbone
        if adapter is None or not Path(adapter.lora_path, "adapter_model.safetensors").exists():
            number = next(self._numbers)
            folder = Path(self._folder.name, str(number))
            config = _peft.describe(backbone.model, lora, 0.0)
            _peft.save_adapter(folder, lora, config, backbone.origin.filed_name)
            adapter = LoRARequest(f"adapter-{number}", number, str(folder))
        self._adapters[lora.checksum] = adapter
        return adapter

    def _sampling(self, request: Request, limit: int, seed: int | None) -> Any:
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
