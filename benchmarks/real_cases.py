"""The runs of `real.py`, and the published returns that they are held against.

SAC's are from the logs released with SimbaV2 (Lee et al., 2025), on v4 of the tasks. TD3's and
PPO's are from Tianshou's benchmark (Weng et al., 2022), on v3. DQN's are read off the plots of
MinAtar (Young and Tian, 2019).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

_MUJOCO = "Hopper-v4", "Walker2d-v4", "HalfCheetah-v4", "Ant-v4"
_MINATAR = "MinAtar/Asterix-v1", "MinAtar/Breakout-v1", "MinAtar/SpaceInvaders-v1"
_MUJOCO_STEPS = 100_000, 300_000, 1_000_000
_RETURNS = {
    "SAC": [(1103, 2160, 2787), (690, 2470, 4536), (6156, 8593, 11321), (747, 3532, 5734)],
    "TD3": [(597, 1583, 3133), (483, 1663, 3842), (5336, 7546, 10127), (828, 2836, 4911)],
    "PPO": [(369, 884, 2483), (363, 1986, 3410), (910, 3927, 5650), (257, 933, 3141)],
}
PUBLISHED: dict[tuple[str, str], dict[int, int]] = {
    (algorithm, task): dict(zip(_MUJOCO_STEPS, returns, strict=True))
    for algorithm, rows in _RETURNS.items()
    for task, returns in zip(_MUJOCO, rows, strict=True)
} | {
    ("DQN", task): {1_000_000: early, 5_000_000: late}
    for task, (early, late) in zip(_MINATAR, [(7, 17), (9, 10), (33, 44)], strict=True)
}
"""By algorithm and task: the mean return after so many steps."""


@dataclass(frozen=True)
class Case:
    algorithm: str
    task: str
    steps: int
    reference: float
    """The return to compare with."""
    settings: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Group:
    cases: list[Case]
    aim: float = 1
    """For the geometric mean of the returns over their references."""
    time_share: int | None = None
    """A run is to take at most one part in so many of Stable-Baselines3's time."""
    seeds: Sequence[int] = (0, 1, 2)
    """None of them has taken part in choosing the defaults."""


def _untuned(algorithm: str, tasks: tuple[str, ...], steps: int, at: int = 0) -> list[Case]:
    return [Case(algorithm, t, steps, PUBLISHED[algorithm, t][at or steps]) for t in tasks]


_USUAL = {"batch_size": 256, "learn_step": 1, "n_step": 1, "gamma": 0.99, "tau": 0.005}
_USUAL |= {"lr_actor": 3e-4, "lr_critic": 3e-4, "rescale": False}
_WIDE = {"network.latent_dim": 256, "network.head_config": {"hidden_size": [256]}}
_SAC = {"policy_freq": 1, "alpha": 1.0, "target_entropy": -1}
_SAC |= {"random_steps": 5000, "training.learning_delay": 5000}
_TD3 = {"policy_freq": 2, "expl_noise": 0.1, "policy_noise": 0.2, "noise_clip": 0.5}
# Tianshou counts its steps from the end of the random ones.
_TD3 |= {"random_steps": 25_000, "training.learning_delay": 25_000}
_PPO: dict[str, object] = {"learn_step": 2048, "batch_size": 64, "update_epochs": 10, "lr": 3e-4}
_PPO |= {"gamma": 0.99, "gae_lambda": 0.95, "clip_coef": 0.2, "vf_coef": 0.25, "ent_coef": 0}
_PPO |= {"standardise": True, "network.latent_dim": 64}
_PPO["network.encoder_config"] = {"activation": "Tanh"}
_PPO["network.head_config"] = {"hidden_size": [64], "activation": "Tanh"}
# The paper has RMSprop, a Huber loss, and a target that is copied every 1,000 steps.
_DQN: dict[str, object] = {"batch_size": 32, "learn_step": 1, "n_step": 1, "double": False}
_DQN |= {"gamma": 0.99, "lr": 2.5e-4, "tau": 1e-3, "eps_end": 0.1, "eps_decay": 0.99963}
_DQN |= {"rescale": False, "replay_buffer.max_size": 100_000, "training.learning_delay": 5000}
_DQN |= {"network.latent_dim": 128, "network.head_config": {"hidden_size": []}}
_DQN["network.encoder_config"] = {"channel_size": [16], "kernel_size": [3], "stride_size": [1]}
_TEXTBOOK = [
    Case("SAC", "HalfCheetah-v4", 100_000, 6156, {**_WIDE, **_USUAL, **_SAC}),
    Case("TD3", "HalfCheetah-v4", 125_000, 5336, {**_WIDE, **_USUAL, **_TD3}),
    Case("PPO", "HalfCheetah-v4", 307_200, 3927, _PPO),
    Case("PPO", "Hopper-v4", 1_000_000, 2483, _PPO),
    Case("DQN", "MinAtar/Breakout-v1", 1_000_000, 9, _DQN),
]
_GRIDS = {"DoorKey-5x5": 200_000, "Unlock": 200_000, "KeyCorridorS3R1": 1_000_000}
GROUPS = {
    "sac": Group(_untuned("SAC", _MUJOCO, 300_000), aim=1.5, time_share=6, seeds=(2, 3, 4)),
    "td3": Group(_untuned("TD3", _MUJOCO, 300_000), aim=1.5, time_share=6),
    "ppo": Group(_untuned("PPO", _MUJOCO, 1_000_000), time_share=3),
    "dqn": Group(_untuned("DQN", _MINATAR, 1_000_000, at=5_000_000), time_share=5),
    "minigrid": Group([Case("PPO", f"MiniGrid-{g}-v0", n, 0.9) for g, n in _GRIDS.items()]),
    "textbook": Group(_TEXTBOOK),
    "atari": Group([Case("DQN", "ALE/RoadRunner-v5", 160_000, 0)], seeds=(0,)),
}
