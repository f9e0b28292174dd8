"""A network as data: its architecture and tensors, without its class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from agilerl.errors import UsageError
from agilerl.modules.init import weight_limit
from agilerl.networks.custom import architectures, full_name, rebuild
from agilerl.networks.encoder_head import BLOCKS, EncoderHead
from agilerl.networks.parameter import LearnedVector
from agilerl.protocols import State

STORABLE: dict[str, type] = {
    **BLOCKS,
    "EncoderHead": EncoderHead,
    "Free": LearnedVector,
}
"""The only classes that a file can name."""
STORED_NAMES: dict[type, str] = {kind: name for name, kind in STORABLE.items()}


def copies(tensors: Mapping[str, Tensor], device: torch.device | None = None) -> dict[str, Tensor]:
    return {key: value.detach().to(device, copy=True) for key, value in tensors.items()}


def network_state(network: nn.Module) -> State:
    kind = type(network)
    return {
        "type": STORED_NAMES.get(kind) or full_name(kind),
        "init": architectures(network),
        "tensors": copies(network.state_dict()),
        "frozen": [key for key, value in network.named_parameters() if not value.requires_grad],
        "evaluating": [path for path, part in network.named_modules() if not part.training],
    }


def _custom_encoder(saved: State) -> State | None:
    """The description of the user's encoder within one of our networks, if it has one."""
    encoder = saved["init"][""]["encoder"] if saved["type"] == EncoderHead.__name__ else None
    return encoder if encoder and "foreign" in encoder else None


def restore_network(name: str, saved: State, present: nn.Module | None) -> nn.Module:
    """A new module. One that is not stored as data takes its class or form from `present`."""
    try:
        if saved["type"] in STORABLE:
            init = dict(saved["init"][""])
            if encoder := _custom_encoder(saved):
                init["encoder"] = rebuild(
                    _given(present).get_submodule("encoder"), encoder["parts"]
                )
            # Twice the stored count, since a constructor may draw some weights again.
            with weight_limit(2 * sum(tensor.numel() for tensor in saved["tensors"].values())):
                network: nn.Module = STORABLE[saved["type"]](**init | {"seed": 0})
        else:
            network = rebuild(_given(present), saved["init"])
        network.load_state_dict(saved["tensors"])
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UsageError(
            f"The saved {name}, a {saved['type']}, does not fit this agent's "
            f"{type(present).__name__}. Pass the same kind of network or encoder_cls. {error}"
        ) from None
    for key, parameter in network.named_parameters():
        parameter.requires_grad_(key not in saved["frozen"])
    for path, part in network.named_modules():
        part.training = path not in saved["evaluating"]
    return network


def _given(present: nn.Module | None) -> nn.Module:
    if present is None:
        raise TypeError("This agent has no such network.")
    return present


def objects_for(
    networks: Mapping[str, State], net_config: Mapping[str, object], given: Mapping[str, object]
) -> State:
    """Constructor keywords for an agent into which `networks` can be restored."""
    options: State = {keyword: value for keyword, value in given.items() if value is not None}
    for name, saved in networks.items():
        encoder = _custom_encoder(saved)
        keyword = "encoder_cls" if encoder else f"{name.partition('_')[0]}_network"
        if (encoder or saved["type"] not in STORABLE) and keyword not in options:
            kind = encoder["foreign"] if encoder else saved["type"]
            raise UsageError(
                f"This agent has a network of your own ({kind}), which is not stored as data. "
                f"Pass it again, as {keyword}."
            )
    if "encoder_cls" in options:
        options["net_config"] = {**net_config, "encoder_cls": options.pop("encoder_cls")}
    return options
