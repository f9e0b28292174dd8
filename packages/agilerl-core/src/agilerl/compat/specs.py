"""AgileRL's `*Spec` classes. Each holds the keys of one part of a manifest, as attributes.

They are checked when a trainer is made, as a manifest's are.
"""

import dataclasses
import enum
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import ClassVar


class Spec(SimpleNamespace):
    implied: ClassVar[Mapping[str, object]] = {}
    """The keys that its class stands for."""

    def __init__(self, **keys: object) -> None:
        super().__init__(**{**self.implied, **keys})

    def model_dump(self) -> dict[str, object]:
        return {key: as_data(value) for key, value in vars(self).items() if value is not None}


def as_data(value: object) -> object:
    if isinstance(value, Spec):
        return value.model_dump()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("agilerl"):
        return as_data({k: v for k, v in vars(value).items() if k != "dtype"})
    if isinstance(value, Mapping):
        return {key: as_data(child) for key, child in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def _spec(name: str, /, **implied: object) -> type[Spec]:
    return type(name, (Spec,), {"implied": implied, "__module__": __name__})


class LLMEnvType(enum.StrEnum):
    ROLLOUT = "rollout"
    DATASET = "dataset"
    REASONING = "reasoning"
    MULTITURN = "multiturn"
    PREFERENCE = "preference"
    SFT = "sft"


CISPOSpec = _spec("CISPOSpec", name="CISPO")
CQNSpec = _spec("CQNSpec", name="CQN")
DDPGSpec = _spec("DDPGSpec", name="DDPG")
DPOSpec = _spec("DPOSpec", name="DPO")
DQNSpec = _spec("DQNSpec", name="DQN")
"""A manifest's `algorithm`, with its keys as keywords. The other algorithms' specs are alike."""
GRPOSpec = _spec("GRPOSpec", name="GRPO")
GSPOSpec = _spec("GSPOSpec", name="GSPO")
IPPOSpec = _spec("IPPOSpec", name="IPPO")
LLMPPOSpec = _spec("LLMPPOSpec", name="LLMPPO")
LLMREINFORCESpec = _spec("LLMREINFORCESpec", name="LLMREINFORCE")
MADDPGSpec = _spec("MADDPGSpec", name="MADDPG")
MATD3Spec = _spec("MATD3Spec", name="MATD3")
NeuralTSSpec = _spec("NeuralTSSpec", name="NeuralTS")
NeuralUCBSpec = _spec("NeuralUCBSpec", name="NeuralUCB")
PPOSpec = _spec("PPOSpec", name="PPO")
RainbowDQNSpec = _spec("RainbowDQNSpec", name="RainbowDQN")
RecurrentPPOSpec = _spec("RecurrentPPOSpec", name="RecurrentPPO")
SFTSpec = _spec("SFTSpec", name="SFT")
TD3Spec = _spec("TD3Spec", name="TD3")

MlpSpec = _spec("MlpSpec", arch="mlp")
CnnSpec = _spec("CnnSpec", arch="cnn")
CnnLstmSpec = _spec("CnnLstmSpec", arch="cnn_lstm")
LstmSpec = _spec("LstmSpec", arch="lstm")
SimbaSpec = _spec("SimbaSpec", arch="simba")
MultiInputSpec = _spec("MultiInputSpec", arch="multiinput")
TournamentSelectionSpec = _spec("TournamentSelectionSpec", strategy="tournament")
MultiFrequencySelectionSpec = _spec("MultiFrequencySelectionSpec", strategy="multi_frequency")
MutationSpec = _spec("MutationSpec", probabilities={})

# These imply no key.
GymEnvSpec = PzEnvSpec = OfflineEnvSpec = BanditEnvSpec = LLMEnvSpec = Spec
TrainingSpec = ReplayBufferSpec = NStepBufferArgs = PerBufferArgs = Spec
MutationProbabilities = RLHyperparameter = NetworkMutationRanges = Spec
NetworkSpec = QNetworkSpec = RainbowQNetworkSpec = ContinuousQNetworkSpec = Spec
DeterministicActorSpec = StochasticActorSpec = ValueNetworkSpec = Spec
FinetuningNetworkSpec = LoraConfigDict = TrainingManifest = Spec
