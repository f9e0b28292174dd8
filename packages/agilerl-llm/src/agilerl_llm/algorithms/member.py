"""What a language agent is: an adapter on a shared model, with its reference and its files."""

import contextlib
import copy
import logging
import os
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import GenerationConfig

from agilerl.plugin_api import (
    EvolvableAlgorithm,
    Ranks,
    UsageError,
    integer,
    refuse_unknown,
    write_atomically,
)
from agilerl.protocols import State
from agilerl_llm.algorithms.placement import KEYWORDS, Placement
from agilerl_llm.algorithms.serving import serving_template
from agilerl_llm.algorithms.wording import WordedAgent
from agilerl_llm.data.chat import Chat
from agilerl_llm.model import peft as _peft
from agilerl_llm.model.adapter import Adapter
from agilerl_llm.model.loading import AGENT_FILE, Opened, locate, model_settings
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.merging import merged
from agilerl_llm.model.origin import QUANTISATION, for_peft, settings_to_reopen, without_home

_log = logging.getLogger("agilerl")
_RANKS = (4, 64)
PathLike = str | os.PathLike[str]


class AdapterAgent(WordedAgent):
    pad_token_id: int | None
    _placement: Placement

    @property
    def accelerator(self) -> Any:
        return self._ranks.accelerator

    @property
    def use_vllm(self) -> bool:
        return self._placement.vllm is not None

    @property
    def use_liger_loss(self) -> bool:
        return self._placement.liger

    @property
    def _ranks(self) -> Ranks:
        return self._placement.ranks

    def _build(
        self, opened: Opened, lora_config: Any, net_config: Mapping[str, Any] | None, tokenizer: Any
    ) -> None:
        settings = dict(net_config or {})
        bounds = [settings.pop(name, None) for name in ("min_rank", "max_rank")]
        if settings and lora_config is not None:
            raise UsageError(f"With a lora_config, set {next(iter(settings))} there.")
        config = _peft.lora_config_of(settings or lora_config)
        self._backbone, lora = opened.backbone, opened.lora
        if lora is None:
            lora = _peft.new_lora(self._backbone.model, config, int(self.rng.integers(2**63)))
        else:
            if settings and not _peft.alike(config, opened.lora_config):
                raise UsageError(
                    "The model's own adapter goes on training, so LoRA settings cannot apply. "
                    "Leave them out, or start from a merged model."
                )
            if lora_config and not _peft.alike(config, opened.lora_config):
                warnings.warn(
                    "The model's own adapter goes on training, so the LoRA settings are not used. "
                    "For a new adapter, merge that one first.",
                    stacklevel=3,
                )
            config = opened.lora_config
        self._start = self._reference = None if lora.equals(None) else lora
        """Frozen adapters, or None for the bare model."""
        # Below the rank of its start, a member could not hold what it is compared with.
        floor = lora.rank if self._start else min(_RANKS[0], lora.rank)
        low = floor if bounds[0] is None else bounds[0]
        high = max(_RANKS[1], lora.rank) if bounds[1] is None else bounds[1]
        low, high = (
            integer("min_rank", low, 1, lora.rank),
            integer("max_rank", high, lora.rank, 4096),
        )
        self._adapter = Adapter(lora, config.lora_dropout, low, high)
        self._reference_pass = 0
        self._place: list[Any] = [None, 0]
        """The fingerprint of the data that a loop last trained it on, and the rows dealt."""
        self._begin_wording(opened, tokenizer)
        self._ends = sorted(self._backbone.end_tokens)
        self._view: tuple[object, Any] | None = None

    def _whole_model(self) -> Any:
        if self._backbone.shards:
            raise UsageError(
                "Under ZeRO stage 3 no process has the whole model. Save the agent, and load it "
                "without the accelerator."
            )
        return self._backbone.copy()

    @property
    def actor(self) -> Any:
        """A `PeftModel` on this agent's live weights, until its rank changes or it loads others."""
        identity = [(p.data_ptr(), p.shape) for p in self._adapter.parameters()]
        if self._view is None or self._view[0] != identity or not _peft.is_unmerged(self._view[1]):
            adapter = self._adapter
            model = _peft.as_peft_model(self._whole_model(), adapter.lora, adapter.dropout)
            self._view = (identity, model)
        return self._view[1]

    def networks(self) -> dict[str, Any]:
        return {"adapter": self._adapter}

    @property
    def updates(self) -> int:
        return self._adapter.updates

    def is_finite(self) -> bool:
        return all(network.is_finite() for network in self.networks().values())

    def set_reference_policy(self, reference_update_tracker: int | None = None) -> None:
        """Make the present policy the reference. Given a count of passes, only when that grows."""
        if reference_update_tracker is None or reference_update_tracker > self._reference_pass:
            self._reference = self._adapter.lora.frozen()
            self._reference_pass = reference_update_tracker or self._reference_pass

    def state_dict(self) -> State:
        """Its moments and references are shared, not copied. Nothing ever writes to those."""
        backbone = self._backbone
        return super().state_dict() | {
            "model": {
                "name": without_home(backbone.name),
                **backbone.origin.state(),
                "fingerprint": backbone.fingerprint,
                "ends": list(self._ends),
            },
            "adapter": self._adapter.state(),
            "start": self._start and self._start.state(),
            "reference": self._reference and self._reference.state(),
            "reference_pass": self._reference_pass,
            "place": list(self._place),
            "pad_token_id": self.pad_token_id,
        }

    def load_state_dict(self, state: State) -> None:
        if state["algo"] == self.algo:
            self._check_model(state["model"])
        super().load_state_dict(state)
        self._adapter = Adapter.from_state(state["adapter"], self.device)
        self._start, self._reference = (
            state[name] and Lora.from_state(state[name], self.device)
            for name in ("start", "reference")
        )
        self._reference_pass, self._view = state["reference_pass"], None
        self._place, self.pad_token_id = list(state["place"]), state["pad_token_id"]
        self._ends = list(state["model"].get("ends", self._ends))

    def _check_model(self, stored: State) -> None:
        """What differs here was asked for, by `model_config`, a model object or a device."""
        backbone = self._backbone
        differences = backbone.origin.differences(stored)
        if stored["fingerprint"] != backbone.fingerprint:
            cause = f" ({differences})" if QUANTISATION in differences else ""
            raise UsageError(
                f"This adapter was trained on other base weights than those of "
                f"{backbone.name or 'the given model'}{cause}. Pass its own model as model=..."
            )
        if differences:
            _log.warning("The model is not as it was when this agent was scored: %s.", differences)

    def blank(self) -> Self:
        twin = copy.copy(self)
        own = {k: copy.copy(v) for k, v in vars(self).items() if isinstance(v, list | dict | set)}
        vars(twin).update(own, rng=copy.deepcopy(self.rng))
        return twin

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: Any) -> Self:
        known = ("model", "actor_network", "model_config", "tokenizer", *KEYWORDS)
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
            objects["model_config"] = settings_to_reopen(locate(model), state["model"], given)
        keywords: dict[str, Any] = {"actor_network": model, "device": device, **objects}
        return cls(**keywords)

    def save_checkpoint(self, path: PathLike, weights_only: bool = False) -> None:
        """`path` becomes a folder: `agent.safetensors`, and `adapter/` in peft's format.

        `weights_only` leaves out the optimiser, which starts anew after loading.
        """
        saved, file = self, _file_in(path)
        if file.parent.is_file():
            raise UsageError(f"A language agent is saved as a folder, but {path} is a file.")
        if weights_only:
            saved = self.clone()
            for network in saved.networks().values():
                network.moments = []
        EvolvableAlgorithm.save_checkpoint(saved, file)
        lora, backbone = self._adapter.lora, self._backbone
        config = _peft.describe(backbone.model, lora, self._adapter.dropout)
        config.base_model_name_or_path = for_peft(backbone.name)
        config.revision = backbone.origin.settings.get("revision")
        # peft and vLLM pass over names that they do not know, and know different ones.
        folder = file.with_name("adapter")
        _peft.save_adapter(folder, lora, config, str, backbone.origin.filed_name)
        decoding = self._generation_config(self._format.get("ends", ()))
        write_atomically(folder / "generation_config.json", decoding.to_json_string().encode())
        jinja = self._format["chat_template"]
        if self._format["template"] or self._usual:
            jinja = None
            with contextlib.suppress(UsageError):  # an agent can be saved without its tokenizer
                jinja = serving_template(self._chat(), self._usual)
        if jinja := jinja.get("default") if isinstance(jinja, dict) else jinja:
            write_atomically(folder / "chat_template.jinja", jinja.encode())

    @abstractmethod
    def _generation_config(self, ends: Iterable[int]) -> GenerationConfig:
        """Under which transformers answers as `act` does, and stops at these tokens too."""

    def load_checkpoint(self, path: PathLike) -> None:
        super().load_checkpoint(_file_in(path))

    @classmethod
    def load(cls, path: PathLike, device: str | torch.device = "cpu", **objects: Any) -> Self:
        """A `model` or `tokenizer` that has no name, or has moved, is passed again."""
        return super().load(_file_in(path), device, **objects)

    def export_merged(self, folder: PathLike) -> None:
        """Write a plain model of transformers, with its tokenizer, that answers as `act` does."""
        folder = Path(folder).expanduser()
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise UsageError(f"{folder} is not empty. Choose another folder.")
        model, ends = merged(self._whole_model(), self._adapter.lora), self._format.get("ends", ())
        if self._tokenizer or self._tokenizer_name() or self._format["template"] or self._usual:
            ends, words = Chat(self.tokenizer, None, False).ends, copy.copy(self.tokenizer)
            words.chat_template = serving_template(self._chat(), self._usual)
            words.save_pretrained(folder)
        model.generation_config = self._generation_config(ends)
        model.save_pretrained(folder, save_original_format=self._backbone.knows_its_files)

    def clean_up(self) -> None:
        """Drop what can be derived again. The model itself goes with the last agent on it."""
        self._view = None
        self._backbone.known.clear()
        super().clean_up()


def _file_in(path: PathLike) -> Path:
    path = Path(path).expanduser()
    return path if path.name == AGENT_FILE else path / AGENT_FILE


def save_llm_checkpoint(agent: AdapterAgent, path: PathLike, weights_only: bool = False) -> None:
    agent.save_checkpoint(path, weights_only)


def export_merged(agent: Any, folder: PathLike) -> None:
    if not isinstance(agent, AdapterAgent):
        raise UsageError(f"Only a language agent can be merged, and this is a {agent.algo}.")
    agent.export_merged(folder)
