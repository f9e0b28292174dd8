"""Every algorithm on every space: it learns with legal actions, or is refused with the reason."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from agilerl.algorithms import DQN
from agilerl.plugins.registry import registry
from agilerl.testing import check_learns
from support import BOX, FOUR, ON_GYMNASIUM, with_slow

OBSERVATIONS = {
    "box": Box(-np.inf, np.inf, (2, 2), np.float64),
    "discrete": Discrete(5, start=-2),
    "multi-discrete": MultiDiscrete([[2, 3], [2, 2]], start=[[1, 1], [0, -1]]),
    "multi-binary": MultiBinary([2, 2]),
    "channels first": Box(0, 255, (2, 5, 6), np.uint8),
    "channels last": Box(0, 255, (6, 5, 3), np.uint8),
    "tuple": spaces.Tuple([Box(-1, 1, ()), spaces.Dict(a=Discrete(2), b=MultiBinary(1))]),
    "dict with image": spaces.Dict(
        camera=Box(0, 255, (5, 5, 1), np.uint8), arm=spaces.Tuple([Discrete(3), Box(0, 1, (1,))])
    ),
}
ACTIONS = {
    "discrete": Discrete(3, start=-1),
    "box": Box(np.array([[0.1, -300]]), np.array([[0.3, 100]]), dtype=np.float64),
    "scalar": Box(-1, 1, ()),
    "whole numbers": Box(0, 4, (1,), np.int32),
    "unbounded": Box(-np.inf, np.inf, (1,)),
    "multi-discrete": MultiDiscrete([[2, 3]], start=[[1, -1]]),
    "multi-binary": MultiBinary([1, 2]),
    "dict": spaces.Dict(a=Discrete(2), b=spaces.Tuple([Box(0, 1, (1,)), MultiBinary(1)])),
    "tuple": spaces.Tuple([Box(0, 1, (2,)), Discrete(2)]),
}
TAKES = dict.fromkeys(["DQN", "RainbowDQN", "CQN"], ("discrete",)) | {"PPO": tuple(ACTIONS)}
TAKES |= dict.fromkeys(["DDPG", "TD3", "SAC"], ("box", "scalar", "whole numbers"))


def quick(algorithm, **more):
    """Settings under which the probe takes some dozens of updates."""
    kind = registry().load("algorithm", algorithm)
    values = {"lr": 5e-3, "lr_actor": 5e-3, "lr_critic": 8e-3, "random_steps": 48, "gamma": 0.0}
    values |= {"batch_size": 32, "num_atoms": 5, "alpha": 0.02, "policy_freq": 1}
    values |= {} if algorithm == "PPO" else {"learn_step": 1.5}
    values = {name: value for name, value in values.items() if hasattr(kind, name)}
    if not issubclass(kind, DQN):
        values.pop("num_atoms", None)
    return {
        "hyperparameters": values | more,
        "settings": {"training.evo_steps": 48, "training.recipe": False},
    }


@pytest.mark.parametrize("space", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", with_slow(ON_GYMNASIUM, "DDPG", "CQN"))
def test_every_observation_space(algorithm, space):
    check_learns(algorithm, observation_space=OBSERVATIONS[space], **quick(algorithm))


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions"),
    [
        ("BC", "dict with image", spaces.MultiDiscrete([2, 3], start=[1, -1])),
        ("BC", "tuple", spaces.MultiBinary(3)),
        ("BC", "discrete", spaces.Box(0, 8, (2,))),
        ("IQL", "channels last", spaces.Box(0, 8, (2,))),
    ],
)
def test_other_spaces_in_a_dataset(algorithm, observations, actions):
    given = {"observation_space": OBSERVATIONS[observations], "action_space": actions}
    values = {"batch_size": 16} | ({"lr": 5e-3} if algorithm == "BC" else {})
    settings = {"training.evo_steps": 48, "training.recipe": False}
    check_learns(algorithm, **given, hyperparameters=values, settings=settings, steps=480)


@pytest.mark.parametrize("space", ACTIONS)
@pytest.mark.parametrize("algorithm", ON_GYMNASIUM)
def test_every_action_space(algorithm, space):
    if space in TAKES[algorithm]:
        check_learns(algorithm, action_space=ACTIONS[space], **quick(algorithm))
    else:
        with pytest.raises(ValueError, match=r"needs a \w+ action space.*since it"):
            registry().load("algorithm", algorithm)(BOX, ACTIONS[space])


@pytest.mark.parametrize(
    "space", [spaces.Graph(BOX, None), spaces.Sequence(BOX), spaces.Dict()], ids=str
)
def test_spaces_of_no_fixed_size_are_refused(space):
    for pair in ((space, FOUR), (BOX, spaces.Tuple([space]))):
        with pytest.raises(ValueError, match=r"no fixed size|empty"):
            registry().load("algorithm", "PPO")(*pair)


@pytest.mark.parametrize("space", ["tuple", "dict with image", "channels last"])
def test_recurrent_ppo_takes_them_too(space):
    options = quick("PPO", recurrent=True, max_seq_len=2)
    check_learns("PPO", observation_space=OBSERVATIONS[space], **options)


def test_nested_observations_are_compiled(caplog):
    check_learns("DQN", observation_space=OBSERVATIONS["tuple"], engine="compiled", **quick("DQN"))
    assert not caplog.messages
