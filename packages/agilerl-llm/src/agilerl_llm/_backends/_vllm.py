"""One vLLM engine, in the trainer's process, that generates for every member at once."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import tempfile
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
from agilerl_llm._data._isolation import own_randomness
from agilerl_llm._model import _peft
from agilerl_llm._model._backbone import Backbone
from agilerl_llm._model._generation import Request
from agilerl_llm._model._lora import Lora
from agilerl_llm._model._sampling import Completion

__all__ = ["VLLMConfig"]

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""vLLM's choices for the largest rank."""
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


class Engine:
    """It starts when it is first used, large enough for all who have joined it by then."""

    def __init__(self, backbone: Backbone, config: VLLMConfig, ranks: Ranks) -> None:
        self._vllm = import_extra("vllm", "use_vllm", "vllm")
        if not backbone.name:
            raise UsageError("vLLM loads the model itself, so it needs one with a name or folder.")
        if ranks.count > 1 and ranks.count % config.tensor_parallel_size:
            raise UsageError(f"tensor_parallel_size must divide the {ranks.count} processes.")
        self.config, self._ranks, self._model = config, ranks, backbone.model
        self._name, self._settings = backbone.name, backbone.settings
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
        ours = {
            "model": self._name,
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "revision": self._settings.get("revision"),
            "trust_remote_code": self._settings.get("trust_remote_code", False),
            "max_model_len": None if self._length == np.inf else int(self._length),
            "enable_prefix_caching": True,
        }
        if self._ranks.count > 1:  # each process is then one worker
            ours["distributed_executor_backend"] = "external_launcher"
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        try:
            with own_randomness(0):  # it reseeds the global generators
                self._llm = self._vllm.LLM(**ours | options | _FIXED)
        except (TypeError, ValueError) as error:
            raise UsageError(f"vLLM does not start with these settings: {error}") from error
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
            shutil.rmtree(oldest.lora_path)
        return [result.outputs[0] for result in results]

    def _adapter(self, lora: Lora) -> Any:
        """New weights get a new name and number. The prefix cache knows adapters only by name."""
        from vllm.lora.request import LoRARequest

        if (adapter := self._adapters.pop(lora.checksum, None)) is None:
            number = next(self._numbers)
            folder = Path(self._folder.name, str(number))
            _peft.save_adapter(folder, lora, _peft.describe(self._model, lora, 0.0))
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
