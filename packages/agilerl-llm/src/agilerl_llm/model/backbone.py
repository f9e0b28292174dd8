"""The frozen model that a whole population runs on, one member's adapter at a time."""

import contextlib
import copy
import functools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_llm.batch import Tokens
from agilerl_llm.model.lora import Lora, adapted, changed_lengths, replacements, weight_of
from agilerl_llm.model.origin import QUANTISATION, Origin, attention_of, without_home
from agilerl_llm.model.trie import Trie

_log = logging.getLogger("agilerl")
_ATTENTION = "agilerl_shared"
_SAVED_WIDTHS = 20
"""About how many vectors of the model's width a layer keeps of each token for the backward pass."""


class AttentionLayout(Protocol):
    """Says which tokens of a packed row attend to which."""

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        """`cap` bounds the scores softly, as in Gemma 2."""


class Shards:
    """Holds a model's weights in parts, one on each process. Every process enters each block."""

    base: Mapping[str, Tensor] = {}
    """This process's part of the weights as they were loaded, if members train those."""

    def using(self, lora: Lora | None) -> contextlib.AbstractContextManager[None]:
        """Within this block the model runs, if all processes make as many passes."""
        raise NotImplementedError

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Around any passes that the processes do not make in step."""
        return contextlib.nullcontext()

    def out_of_step(self, idle: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
        """The same, inside `using`. `idle` makes a pass for the other processes' sake."""
        return contextlib.nullcontext()


Sharder = Callable[[PreTrainedModel, Iterable[nn.Module]], Shards]
"""Of a model, and its layers. It is done with each of those before it takes the next."""


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    for name in ("s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"attention with {name}")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    parts = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    cap = options.get("softcap") if options["caps_scores"] else None
    return options["token_layout"].attend(*parts, scale, options.get("sliding_window"), cap)[
        None
    ], None


transformers.AttentionInterface.register(_ATTENTION, _attention)


def shallow_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A frozen copy of the modules, on the same weights."""
    shared: dict[int, Tensor] = {id(buffer): buffer for buffer in model.buffers()}
    for p in model.parameters():
        shared[id(p)] = nn.Parameter(p.detach(), False) if type(p) is nn.Parameter else p
    twin = copy.deepcopy(model, shared).eval()
    for layer in twin.modules():
        # Or on some CPUs bitsandbytes would repack the weight for a kernel with no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
    return twin


class Backbone:
    """The model in two parts: a body, which gives each token's features, and a head for logits."""

    source_model: nn.Module | None = None
    """The object whose weights these are, kept so that its identity is not reused."""
    has_original_names = True
    """Whether transformers can save it under the names that its files had. Loading an adapter into
    it makes it remember the adapter's names instead.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        settings: Mapping[str, object],
        device: torch.device,
        shard: Sharder | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """With a `dtype`, each layer gets it just before it is divided."""
        dtype = dtype or model.dtype
        if shard and getattr(model, "is_quantized", False):
            raise UsageError("Neither FSDP nor ZeRO stage 3 can divide a quantised model.")
        self.model, self.settings = shallow_copy(model), dict(settings)
        self.name: str = model.name_or_path
        self.fingerprint, self.origin = _fingerprint(model), Origin.of(model, settings, dtype)
        self.layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.shards = shard and shard(self.model, _cast(self.model, self.layers, dtype))
        self.device: torch.device = self.model.to(device).device
        config = model.config.get_text_config()
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        ends = (model.generation_config.eos_token_id, getattr(config, "eos_token_id", None))
        self.end_tokens = {int(t) for end in ends if end is not None for t in np.ravel(end)}
        self.token_bytes = _SAVED_WIDTHS * config.hidden_size * config.num_hidden_layers
        self.token_bytes *= dtype.itemsize
        self.cached_bytes = cached_bytes(config, dtype)
        self.dtype, self.full_precision = dtype, dtype.itemsize >= 4
        if dtype == torch.float16:
            _log.warning("Small gradients vanish in float16. Prefer bfloat16 or float32.")
        self.logprob_cache: dict[tuple[object, ...], list[Tensor]] = {}
        """Log-probabilities under frozen adapters, which are the same for every member."""
        self._body = self.model.get_decoder()
        self._caps_scores = attention_of(self._body.config) != "sdpa"  # which leaves any cap out
        self._squares: dict[str, Tensor] = {}
        self._output: type[ModelOutput] | None = None
        with torch.no_grad(), self.with_adapter(None):
            self.shares_prefixes = self._probe(config)

    def copy(self) -> PreTrainedModel:
        return shallow_copy(self.model)

    def whole_model(self) -> PreTrainedModel:
        """A copy that runs without the other processes."""
        if self.shards:
            raise UsageError(
                "Under FSDP or ZeRO stage 3 no process has the whole model. Save the agent, and "
                "load it without the accelerator."
            )
        return self.copy()

    def check_tokens(self, rows: Iterable[Tokens]) -> None:
        size = self.vocabulary
        if any(len(tokens) and not 0 <= tokens.min() <= tokens.max() < size for tokens in rows):
            raise UsageError(
                f"A token is outside the model's vocabulary of {size:,}. Is this its tokenizer?"
            )

    def identity(self) -> State:
        """What a saved agent stores of its model."""
        name, origin = without_home(self.name), self.origin.state()
        return {"name": name, **origin, "fingerprint": self.fingerprint}

    def check_identity(self, stored: State) -> None:
        """Other weights are refused. Other settings were asked for, so they only get a notice."""
        differences = self.origin.differences(stored)
        if stored["fingerprint"] != self.fingerprint:
            cause = f" ({differences})" if QUANTISATION in differences else ""
            raise UsageError(
                f"This adapter was trained on other base weights than those of "
                f"{self.name or 'the given model'}{cause}. Pass its own model as model=..."
            )
        if differences:
            _log.warning("The model is not as it was when this agent was scored: %s.", differences)

    @contextlib.contextmanager
    def with_adapter(
        self, lora: Lora | None, dropout: tuple[float, int] | None = None, recompute: bool = False
    ) -> Iterator[None]:
        """Run with an adapter. With `recompute`, the backward pass belongs inside the block too."""
        with contextlib.ExitStack() as undo:
            if self.shards:
                undo.enter_context(self.shards.using(lora))
            elif lora:
                for module, attribute, tensor in replacements(self.model, lora):
                    vars(module)[attribute] = tensor  # which hides the parameter
                    undo.callback(vars(module).pop, attribute)
            magnitudes = lora.magnitudes_by_layer() if lora else {}
            for i, (name, down, up) in enumerate(lora.layers(self.dtype) if lora else ()):
                assert lora is not None
                layer, stretch = self.model.get_submodule(name), None
                if magnitudes:  # DoRA takes no gradient through the lengths
                    lengths = changed_lengths(layer, self._squares_of(name), down, up, lora.scaling)
                    stretch = (magnitudes[name] / lengths - 1).to(self.dtype)
                seeded = dropout and (dropout[0], dropout[1] + i)
                bound = layer, layer.forward, down, up, lora.scaling, seeded, stretch
                undo.enter_context(replaced_forward(layer, functools.partial(adapted, *bound)))
            # The model's own switch works only in training mode, which also turns on dropout.
            for layer in self.layers if recompute else ():
                again = functools.partial(checkpoint, layer.forward, use_reentrant=False)
                undo.enter_context(replaced_forward(layer, again))
            yield

    def _squares_of(self, name: str) -> Tensor:
        if name not in self._squares:
            self._squares[name] = weight_of(self.model.get_submodule(name)).square().sum(1)
        return self._squares[name]

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        return self.shards.gathered() if self.shards else contextlib.nullcontext()

    def out_of_step(self) -> contextlib.AbstractContextManager[None]:
        """Within `gathered` and `with_adapter`: each process makes as many passes as it needs."""
        if not self.shards:
            return contextlib.nullcontext()
        token = torch.ones((1, 1), dtype=torch.int64, device=self.device)
        return self.shards.out_of_step(lambda: self.features(token, token))

    @property
    def head_learns(self) -> bool:
        """With the present adapter."""
        head = self.model.get_output_embeddings()
        return self._output is not None and head is not None and head.weight.requires_grad

    @contextlib.contextmanager
    def packed_attention(self, shared: bool = True) -> Iterator[None]:
        """Within this block, `packed_features` works, and `features` does not."""
        config = self._body.config
        usual = attention_of(config)
        config._attn_implementation = _ATTENTION if shared else usual
        try:
            yield
        finally:
            config._attn_implementation = usual

    def features(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """[rows, length] to [rows, length, width], for rows padded on the right."""
        part = self.model if self._output is None else self._body
        return part(input_ids=tokens, attention_mask=mask, use_cache=False)[0]

    def packed_features(self, tokens: Tensor, positions: Tensor, layout: AttentionLayout) -> Tensor:
        """[nodes] to [nodes, width]."""
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        ours = {"token_layout": layout, "caps_scores": self._caps_scores}
        return self._body(**inputs, use_cache=False, **ours)[0].squeeze(0)

    @contextlib.contextmanager
    def capture_features(self) -> Iterator[list[Tensor]]:
        """A list that holds the features of each row's last token in the latest pass."""
        latest: list[Tensor] = []

        def keep(body: nn.Module, arguments: object, output: ModelOutput) -> None:
            latest[:] = [output[0][:, -1]]

        with self._body.register_forward_hook(keep):
            yield latest

    def output_layer(self, user: str) -> nn.Linear:
        """The layer that takes the features. `user` is what needs them."""
        layer = self.model.get_output_embeddings()
        if self._output is None or not isinstance(layer, nn.Linear):
            name = type(self.model).__name__
            raise UsageError(f"{user} needs a model's last hidden states, which {name} hides.")
        return layer

    def logits(self, features: Tensor) -> Tensor:
        """[n, width] to [n, vocabulary], in float32.

        The whole model runs with its body left out, since some scale or cap their logits.
        """
        if self._output is None:
            return features.float()
        output = self._output(last_hidden_state=features[None])
        unused = torch.zeros((1, len(features)), dtype=torch.int64, device=self.device)
        with replaced_forward(self._body, lambda *_, **__: output):
            return self.model(input_ids=unused, use_cache=False).logits.squeeze(0).float()

    def trial_tokens(self, numbers: ArrayLike) -> np.ndarray:
        """Ordinary ones. A vocabulary begins with unused ones, on which rounding runs wild."""
        return (300 + 97 * np.asarray(numbers)) % self.vocabulary

    def _probe(self, config: PretrainedConfig) -> bool:
        """Find by trial whether the head runs apart, and whether packed rows give the same."""
        rows = self.trial_tokens([[3, 4, 5, 6, 7], [3, 4, 8, 9, 7]])
        tokens = torch.from_numpy(rows).to(self.device)
        mask = torch.ones_like(tokens)
        expected = self.features(tokens, mask).flatten(0, 1).float()
        tolerance = 1e-3 if self.full_precision else 0.1

        def check(features: Tensor) -> None:
            if not torch.dist(self.logits(features), expected) <= tolerance * expected.norm():
                raise NotImplementedError("different logits")

        apart, layer_types = False, getattr(config, "layer_types", None) or ["sliding_attention"]
        try:
            output = self._body(input_ids=tokens, attention_mask=mask, use_cache=False)
            self._output = type(output)
            check(output[0].flatten(0, 1))
            apart = True
            if others := set(layer_types) - {"full_attention", "sliding_attention"}:
                raise NotImplementedError(f"{min(others)} layers")
            if not self.model.is_backend_compatible():
                raise NotImplementedError("attention of its own")
            trie = Trie(list(rows), self.device)
            with self.packed_attention():
                packed = self.packed_features(trie.tokens, trie.positions, trie)
            check(packed[torch.from_numpy(np.concatenate(trie.paths))])
            slides = "sliding_attention" in layer_types and getattr(config, "sliding_window", None)
            if slides and not any(trie.windows):  # the trial is too short to show it
                raise NotImplementedError("a window that only its mask knows")
        except Exception as error:  # whatever an unknown architecture makes of the attempt
            self._output = self._output if apart else None
            name = type(self.model).__name__
            _log.info("%s cannot share prompts (%s), so it takes the plain path.", name, error)
            return False
        return True


def _fingerprint(model: nn.Module) -> int:
    """Of a sample of the weights. It is the same in float32 and in bfloat16."""
    total = 0
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 251)]
        sample = sample.to("cpu", torch.bfloat16).float().contiguous()
        total = zlib.crc32(sample.numpy().data, total)
    return total


def cached_bytes(config: PretrainedConfig, dtype: torch.dtype) -> int:
    """Of one token's keys and values."""
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * heads * width * config.num_hidden_layers * dtype.itemsize


def _cast(model: nn.Module, layers: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[nn.Module]:
    """The layers, each as it is asked for. What lies outside them comes first."""
    inside = {id(p) for layer in layers for p in layer.parameters()}
    stored = model.dtype

    def cast(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.dtype == stored:
                parameter.data = parameter.data.to(dtype)

    cast(p for p in model.parameters() if id(p) not in inside)
    for layer in layers:
        cast(layer.parameters())
        yield layer


@contextlib.contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    previous, vars(module)["forward"] = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if previous is not None:
            module.forward = previous
