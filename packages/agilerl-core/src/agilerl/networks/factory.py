"""From `net_config` and an observation space to networks."""

import copy
import inspect
from collections.abc import Collection, Mapping

import torch
from gymnasium import spaces
from torch import nn

from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import nest
from agilerl.errors import UsageError, integer, refuse_unknown, unknown
from agilerl.modules.block import MAX_WIDTH
from agilerl.modules.cnn import default_cnn
from agilerl.networks.custom import note_inputs
from agilerl.networks.encoder_head import BLOCKS, EncoderHead, InputFormat, as_vector
from agilerl.plugins.translation import translate
from agilerl.protocols import State

_KEYS = ["latent_dim", "min_latent_dim", "max_latent_dim", "encoder_config", "head_config"]
_KEYS += ["simba", "recurrent", "encoder_cls", "squash_output"]
_NOT_CONFIGURABLE = """
    num_inputs input_size input_shape observation_space num_outputs residual norm_eps output_eps
    state_shape window_size init_dicts noisy noise_std device seed
"""

# Inputs, 64, 64, outputs. The default bounds keep every descendant within one compiled shape.
_WIDTH, _NARROWEST = 64, 48
_HEAD: State = {
    "hidden_size": [_WIDTH],
    "layer_norm": True,
    "min_mlp_nodes": _NARROWEST,
    "max_mlp_nodes": _WIDTH,
    "max_hidden_layers": 2,
}
_SIMBA: State = {"hidden_size": _WIDTH, "num_blocks": 1}
_RESNET: State = {"channel_size": 16, "kernel_size": 3, "stride_size": 2, "num_blocks": 1}
_LSTM: State = {
    "hidden_state_size": 32,
    "min_hidden_state_size": 25,
    "max_hidden_state_size": 32,
    "max_layers": 1,
}
_LARGE_IMAGE, _LARGE_IMAGE_LATENT = 64, 512


class NetworkFactory:
    """With `recurrent`, networks carry an LSTM's state from step to step."""

    def __init__(
        self, encoding: Encoding, net_config: Mapping[str, object], recurrent: bool = False
    ) -> None:
        self._encoding, self._config = encoding, _section("net_config", net_config, _KEYS)
        self._encoder = _section("encoder_config", self._config.get("encoder_config"))
        self._memory: State | None = None
        self._memory_keys = set[str]()
        if recurrent:
            self._encoder = translate(BLOCKS["EvolvableLSTM"], "__init__", self._encoder)
            keys = _keys("EvolvableLSTM") - _keys("EvolvableMLP")
            self._memory_keys = keys
            given = {key: self._encoder.pop(key) for key in list(self._encoder) if key in keys}
            self._memory = _completed(given, _LSTM, "hidden_state_size")
        self._kind = self._choose_encoder()
        sides = [min(leaf.encoded[1:]) for leaf in encoding.leaves.values() if leaf.is_image]
        self._large = max(sides, default=0) >= _LARGE_IMAGE

    def _choose_encoder(self) -> str | type[nn.Module]:
        """A built-in block by name, or a user's class."""
        config, encoding = self._config, self._encoding
        for key in ("simba", "recurrent", "squash_output"):
            if not isinstance(config.get(key, False), bool):
                raise UsageError(f"{key} must be true or false, not {config[key]!r}.")
        chosen = [config.get("encoder_cls"), config.get("simba") and "EvolvableSimBa"]
        chosen += [config.get("recurrent") and not self._memory and "EvolvableLSTM"]
        if len(chosen := [kind for kind in chosen if kind]) > 1:
            raise UsageError("net_config may choose only one of encoder_cls, simba and recurrent.")
        if not chosen and encoding.has_image and "hidden_size" not in self._encoder:
            return "EvolvableCNN" if "" in encoding.leaves else "EvolvableMultiInput"
        if not chosen:
            nested_keys = self._encoder.keys() - _keys("EvolvableMLP")
            of_nested = _keys("EvolvableMultiInput") | {"vector_space_mlp"}
            nested = "" not in encoding.leaves and nested_keys & of_nested
            return "EvolvableMultiInput" if nested else "EvolvableMLP"
        if isinstance(chosen[0], str):
            names = {name.removeprefix("Evolvable").lower(): name for name in BLOCKS}
            del names["makeevolvable"]
            if (name := chosen[0].lower().removeprefix("evolvable")) not in names:
                raise unknown("encoder_cls", chosen[0], names)
            return names[name]
        if not (isinstance(chosen[0], type) and issubclass(chosen[0], nn.Module)):
            raise UsageError(f"encoder_cls must be a torch module's class, not {chosen[0]!r}.")
        return chosen[0].__name__ if chosen[0] in BLOCKS.values() else chosen[0]

    def network(
        self,
        outputs: int,
        seed: int,
        *,
        actions: int = 0,
        encoder_of: EncoderHead | None = None,
        is_critic: bool = False,
        head: Mapping[str, object] | None = None,
        soft: bool = False,
    ) -> EncoderHead:
        """A critic also takes `actions` numbers. With `encoder_of`, it shares that encoder.

        A `soft` network's outputs start near 0, unless `output_vanish` says how they start.
        """
        config = self._config
        if "latent_dim" in config or self._large:
            latent = config.get("latent_dim", _LARGE_IMAGE_LATENT)
            latent, low, high = integer("latent_dim", latent, high=MAX_WIDTH), 8, 512
        else:
            latent, low, high = _WIDTH, _NARROWEST, _WIDTH
        encoder: State | nn.Module | None = None
        if encoder_of is not None:
            latent, form = encoder_of.latent_dim, InputFormat(actions=actions)
        elif isinstance(self._kind, str):
            encoder, form = self._block(self._kind, latent, actions)
        else:
            encoder, latent = self._custom(self._kind, latent, seed)
            form = InputFormat(flat=False, actions=actions)

        default: State = {"hidden_size": []} if self._large and not form.actions else _HEAD
        default = default | {"max_hidden_layers": 1} if is_critic or self._memory else default
        given = _section("head_config", config.get("head_config"))
        if is_critic:  # a value has no bounds
            given.pop("output_activation", None)
        given = _block_section("head_config", given, "EvolvableMLP")
        head = _completed(given, default, "hidden_size") | dict(head or {})
        memory: State | None = None
        inputs = latent + form.actions
        if self._memory:
            size = self._memory["hidden_state_size"]
            memory = {"type": "EvolvableLSTM", "input_size": inputs, "num_outputs": size}
            memory, inputs = memory | {"output_activation": "ReLU"} | self._memory, size
        head |= {"num_inputs": inputs, "num_outputs": outputs}
        bounds = config.get("min_latent_dim", low), config.get("max_latent_dim", high)
        network = EncoderHead(encoder, head, *bounds, memory, form, seed)
        if soft and "output_vanish" not in head:
            network.soften(0.05)
        return network

    def _block(self, kind: str, latent: int, actions: int) -> tuple[State, InputFormat]:
        encoding = self._encoding
        given = _block_section("encoder_config", self._encoder, kind, self._memory_keys)
        leaf, form = encoding.leaves.get(""), InputFormat(flat=False, actions=actions)
        block: State
        default: State
        if kind in ("EvolvableMLP", "EvolvableSimBa"):
            default = {"hidden_size": []} if kind == "EvolvableMLP" else _SIMBA
            block, form = default | {"num_inputs": encoding.width + actions}, InputFormat()
        elif kind == "EvolvableMultiInput" and not leaf:
            block = {"observation_space": self._encoded_space()}
        elif kind == "EvolvableLSTM" and leaf and len(leaf.shape) == 2:
            block = _completed(given, _LSTM, "hidden_state_size") | {"input_size": leaf.shape[1]}
            form = InputFormat(window=leaf.shape[1], actions=actions)
        elif kind in ("EvolvableCNN", "EvolvableResNet") and leaf and leaf.is_image:
            default = default_cnn(leaf.encoded) if kind == "EvolvableCNN" else _RESNET
            block = default | {"input_shape": list(leaf.encoded)}
        else:
            needs = {
                "EvolvableMultiInput": "a Dict or Tuple",
                "EvolvableLSTM": "a window of steps, as FrameStackObservation gives",
            }
            raise UsageError(f"{kind} needs {needs.get(kind, 'an image')}, not {encoding.space}.")
        block |= {"output_activation": given.get("activation", "ReLU")}
        return {"type": kind, **block, **given, "num_outputs": latent}, form

    def _custom(self, kind: type[nn.Module], latent: int, seed: int) -> tuple[nn.Module, int]:
        """It gets `encoder_config`, and whichever sizes its constructor has a keyword for."""
        example = self._encoding(self._encoding.example(2))
        offers = {
            "observation_space": self._encoded_space(),
            "num_inputs": as_vector(example).shape[1],
            "input_shape": getattr(example, "shape", [0])[1:],
            "num_outputs": latent,
            "latent_dim": latent,
        }
        wanted = inspect.signature(kind).parameters
        options = {key: value for key, value in offers.items() if key in wanted} | self._encoder
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            try:
                encoder = kind(**options)
                _, latent = copy.deepcopy(encoder).eval()(example).shape
            except (RuntimeError, TypeError, ValueError) as error:
                raise UsageError(
                    f"encoder_cls {kind.__name__} must be made from encoder_config, and turn "
                    f"a batch of observations into [batch, features]. {error}"
                ) from error
        if latent != self._config.get("latent_dim", latent):
            raise UsageError(f"encoder_cls gives {latent} features, which is not latent_dim.")
        note_inputs(encoder, (example,))
        return encoder, latent

    def _encoded_space(self) -> spaces.Space[object]:
        def space(tree: object) -> spaces.Space[object]:
            if isinstance(tree, dict):
                return spaces.Dict([(key, space(part)) for key, part in tree.items()])
            if isinstance(tree, tuple):
                return spaces.Tuple(map(space, tree))
            assert isinstance(tree, spaces.Box)
            return tree

        leaves, inf = self._encoding.leaves.items(), float("inf")
        return space(nest({path: spaces.Box(-inf, inf, leaf.encoded) for path, leaf in leaves}))


def _keys(kind: str) -> set[str]:
    return set(inspect.signature(BLOCKS[kind]).parameters) - set(_NOT_CONFIGURABLE.split())


def _completed(given: State, default: State, size: str) -> State:
    """The narrow default bounds go with the default size. Given a size, the block's own apply."""
    return given if size in given else default | given


def _block_section(name: str, given: State, kind: str, more: Collection[str] = ()) -> State:
    return _section(name, translate(BLOCKS[kind], "__init__", given), _keys(kind) | set(more))


def _section(name: str, given: object, keys: Collection[str] | None = None) -> State:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{name} must be a mapping of settings, not {given!r}.")
    if keys is not None:
        refuse_unknown(f"{name} key", given or {}, keys)
    return dict(given or {})
