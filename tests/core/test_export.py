"""Exported files under onnxruntime, against the agents' own `act`."""

import copy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import agilerl
from agilerl.algorithms import CQN, DDPG, DQN, PPO, SAC, TD3, RainbowDQN
from agilerl.cli import main
from agilerl.envs.spaces import flatten, nest
from agilerl.hpo.mutation import Mutations
from agilerl.modules.layers import ACTIVATIONS
from agilerl.plugin_api import UsageError
from agilerl.wrappers.agent import RSNorm
from agilerl.wrappers.make_evolvable import MakeEvolvable
from support import BOX, FOUR, ROOT, assert_same, dqn, environment, python

slow = pytest.mark.slow
ROWS = 100
FAR = Box(np.float32([900, -1e-3, -1]), np.float32([1500, 2e-3, 1]))
"""Its features need shifting, enlarging and nothing."""
LOPSIDED = Box(np.float32([-3, 10]), np.float32([0.5, 40]))
SCREEN = Box(0, 255, (28, 30, 3), np.uint8)
MIXED = Dict(aim=LOPSIDED, keys=Tuple([Discrete(3, start=-1), MultiBinary(2)]))
NESTED = Dict(
    arm=Tuple([FAR, Discrete(3, start=2)]),
    eye=Box(0, 255, (9, 9, 1), np.uint8),
    flags=MultiBinary(3),
    place=MultiDiscrete([2, 3], dtype=np.int32),
)


def draw(space, rows=ROWS):
    space = copy.deepcopy(space)
    space.seed(1)
    return [space.sample() for _ in range(rows)]


def stacked(values, space):
    leaves = flatten(space).items()
    return {p: np.array([flatten(v)[p] for v in values], leaf.dtype) for p, leaf in leaves}


def lively(agent):
    """With statistics, and outputs of mean 0 and deviation 1, so that actions vary."""
    space = agent.observation_space
    obs = nest(stacked(draw(space), space))
    seen = agent.encoding.samples(agent.encoding.batch(obs))
    agent.learner.normalizer.add(agent.learner.normalizer.measure(seen))
    *_, last = (m for m in agent.actor.modules() if getattr(m, "bias", None) is not None)
    last = agent.actor.head.output if hasattr(agent.actor, "head") else last
    with torch.no_grad():
        output = agent.actor(agent.preprocess_observation(obs))
        last.bias.sub_(output.mean(0)).div_(output.std(0))
        last.weight.div_(output.std(0)[:, None])
    return agent


def session(path="policy.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def names(values):
    return [value.name for value in values]


def check(agent, observations=None, masks=None, path=None):
    """In batches of several sizes, the file takes the agent's actions, and those vary."""
    if path is None:
        form = "onnx" if masks is None else "onnx_masked"
        (path,) = agilerl.export(agent, **{form: "policy.onnx"})
    runtime, observations = session(path), observations or draw(agent.observation_space)
    columns = list(stacked(observations, agent.observation_space).values())
    columns += [] if masks is None else [masks]
    pairs = zip(observations, [None] * len(observations) if masks is None else masks, strict=True)
    own = stacked([agent.act(*pair) for pair in pairs], agent.action_space)
    feed = dict(zip(names(runtime.get_inputs()), columns, strict=True))
    for rows in (1, 2, len(observations)):
        outputs = runtime.run(None, {name: column[:rows] for name, column in feed.items()})
        leaves = flatten(agent.action_space).values()
        for found, wanted, leaf in zip(outputs, own.values(), leaves, strict=True):
            torch.testing.assert_close(found, wanted[:rows], atol=2e-4, rtol=0)
            assert all(leaf.contains(np.asarray(action)) for action in found)
            assert len(np.unique(wanted, axis=0)) > 1
    return runtime


def test_a_discrete_policy_from_the_command_line(capfd):
    agent = lively(DQN(FAR, Discrete(4, start=-2), seed=0))
    agent.save_checkpoint("agent.pt")
    main(["export", "agent.pt", "--onnx", "out/policy.onnx"])
    assert capfd.readouterr() == ("Saved in out/policy.onnx\n", "")
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    assert b".py" not in Path("out/policy.onnx").read_bytes()
    runtime = check(agent, path="out/policy.onnx")
    values = (*runtime.get_inputs(), *runtime.get_outputs())
    assert [(value.name, value.type, value.shape) for value in values] == [
        ("obs", "tensor(float)", ["batch", 3]),
        ("action", "tensor(int64)", ["batch"]),
    ]


def test_a_continuous_policy_with_standardised_observations():
    agent = lively(RSNorm(TD3(FAR, LOPSIDED, seed=0)))
    before = agent.state_dict()
    outlier = np.float32([1e5, 0, 0])  # which is cut at ten deviations
    check(agent, [*draw(FAR), outlier])
    assert_same(agent.state_dict(), before)


def test_an_image_policy_takes_bytes_and_leaves_its_critic_out():
    agent = lively(PPO(SCREEN, FOUR, share_encoders=False, seed=0))
    (obs,) = check(agent).get_inputs()
    assert (obs.type, obs.shape) == ("tensor(uint8)", ["batch", 28, 30, 3])
    weights = sum(parameter.nbytes for parameter in agent.actor.parameters())
    assert weights < Path("policy.onnx").stat().st_size < 1.2 * weights


@slow
def test_a_recurrent_policy_carries_its_state():
    agent = lively(PPO(FAR, MIXED, recurrent=True, seed=0))
    agilerl.export(agent, onnx="policy.onnx")
    runtime, episodes = session(), np.reshape(draw(FAR, 36), (3, 12, 3))
    assert names(runtime.get_inputs()) == ["obs", "state"]
    outputs = ["action.aim", "action.keys.0", "action.keys.1", "next_state"]
    assert names(runtime.get_outputs()) == outputs
    state, steps = agent.get_initial_hidden_state(3), []
    for obs in episodes.swapaxes(0, 1):
        *actions, state = runtime.run(None, {"obs": obs, "state": state})
        steps.append(actions)
    for index, episode in enumerate(episodes):
        agent.reset_memory()
        for obs, actions in zip(episode, steps, strict=True):
            for found, wanted in zip(actions, flatten(agent.act(obs)).values(), strict=True):
                np.testing.assert_allclose(found[index], wanted, atol=2e-4)
    forgetful, *_ = runtime.run(None, {"obs": episodes[:, -1], "state": np.zeros_like(state)})
    assert np.abs(forgetful - steps[-1][0]).max() > 0.1


CASES = {
    "rainbow": (RainbowDQN, FAR, Discrete(3, start=5), {}),
    "cqn": (CQN, Discrete(12, start=-3), FOUR, {}),
    "ddpg": (DDPG, FAR, LOPSIDED, {}),
    "ddpg, whole numbers": (DDPG, BOX, Box(-2, 7, (2, 2), np.int16), {}),
    "td3, shared encoder": (TD3, SCREEN, LOPSIDED, {}),
    "sac": (SAC, FAR, LOPSIDED, {}),
    "sac, doubles": (SAC, Box(-5, 300, (2, 3), np.float64), Box(0.1, 0.7, (), np.float64), {}),
    "ppo, box": (PPO, FAR, LOPSIDED, {}),
    "ppo, unbounded": (PPO, Box(-np.inf, np.inf, (3,)), Box(-np.inf, np.inf, (2,)), {}),
    "ppo, whole numbers": (PPO, Box(0, 1, ()), Box(0, 9, (2,), np.uint8), {}),
    "ppo, several choices": (PPO, BOX, MultiDiscrete([3, 3, 2], start=[1, -1, 0]), {}),
    "ppo, bits": (PPO, Box(0, 1, (6,), bool), MultiBinary([2, 2]), {}),
    "ppo, nested": (PPO, NESTED, MIXED, {}),
    "frame stack": (DQN, Box(0, 255, (4, 84, 84), np.uint8), FOUR, {}),
    "colour stack": (DQN, Box(0, 100, (2, 12, 12, 3), np.uint8), FOUR, {}),
    "grey": (DQN, Box(0, 255, (10, 10), np.uint8), FOUR, {}),
    "float image": (DQN, Box(2000, 3000, (2, 8, 8)), FOUR, {}),
    "simba": (SAC, FAR, LOPSIDED, {"simba": True}),
    "resnet": (DQN, SCREEN, FOUR, {"encoder_cls": "resnet"}),
    "window": (DQN, Box(-1, 1, (4, 3)), FOUR, {"recurrent": True}),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_algorithms_spaces_and_encoders(case):
    kind, observed, actions, config = CASES[case]
    check(lively(kind(observed, actions, net_config=config, seed=0)))


@slow
@pytest.mark.parametrize("case", ["rainbow", "simba", "ppo, nested", "resnet", "window"])
def test_mutated_networks(case):
    kind, observed, actions, config = CASES[case]
    agent = kind(observed, actions, net_config=config, seed=0)
    before = [parameter.shape for parameter in agent.actor.parameters()]
    mutations = Mutations(0, 1, 0.5, 0.5, 0.2, 0, rand_seed=0)
    for _ in range(25):
        (agent,) = mutations.mutation([agent])
    assert [parameter.shape for parameter in agent.actor.parameters()] != before
    check(lively(agent))


@slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    config = {"head_config": {"hidden_size": [16], "activation": activation}}
    check(lively(DDPG(BOX, LOPSIDED, net_config=config, seed=0)))


@slow
@pytest.mark.parametrize("evolvable", [False, True])
def test_a_network_of_ones_own(evolvable):
    norm = nn.LayerNorm(16) if evolvable else nn.BatchNorm1d(16)
    layers = nn.Linear(5, 16), norm, nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 4)
    network = nn.Sequential(*layers)
    network(torch.randn(50, 5) * 3)
    network = MakeEvolvable(network, torch.zeros(2, 5)) if evolvable else network
    agent = dqn(actor_network=network)
    agent.save_checkpoint("agent.pt")
    agilerl.export("agent.pt", onnx="policy.onnx", actor_network=network)
    check(agent, [5 * obs for obs in draw(BOX)], path="policy.onnx")


@slow
@pytest.mark.parametrize(("kind", "actions"), [(DQN, Discrete(5, start=1)), (PPO, MIXED)])
def test_a_given_mask_is_obeyed(kind, actions):
    agent, rng = lively(kind(BOX, actions, seed=0)), np.random.default_rng(0)
    masks = rng.random((ROWS, 5)) < 0.4
    masks[np.arange(ROWS), rng.integers(3, size=ROWS)] = True
    assert names(check(agent, masks=masks).get_inputs()) == ["obs", "action_mask"]


@slow
@pytest.mark.parametrize(("kind", "mask"), [(DQN, Box(0, 2, (4,), np.int8)), (PPO, MultiBinary(4))])
def test_a_mask_in_the_observation_is_obeyed(kind, mask):
    agent = lively(kind(Dict(action_mask=mask, observation=BOX), FOUR, seed=0))
    runtime = check(agent)
    feed = {"obs.action_mask": np.eye(4, dtype=np.int8), "obs.observation": np.zeros((4, 5), "f")}
    assert runtime.run(None, feed)[0].tolist() == [0, 1, 2, 3]


@slow
@pytest.mark.parametrize(("kind", "actions"), [(DQN, FOUR), (SAC, LOPSIDED), (PPO, MIXED)])
def test_nan_still_gives_a_legal_action(kind, actions):
    runtime = check(lively(kind(BOX, actions, seed=0)))
    outputs = runtime.run(None, {"obs": np.full((1, 5), np.nan, "f")})
    for (found,), leaf in zip(outputs, flatten(actions).values(), strict=True):
        assert leaf.contains(np.asarray(found))


@slow
def test_the_example_plugin(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/plugin/src")
    from agilerl_munchausen.algorithm import MunchausenDQN

    check(lively(MunchausenDQN(FAR, Discrete(3, start=1), seed=0)))


class Contrary(DQN):
    def choose(self, output, mask):
        return super().choose(-output, mask)


class Strange(nn.Linear):
    def __init__(self, twist):
        super().__init__(5, 4)
        self.twist = twist

    def forward(self, x):
        return super().forward(self.twist(x))


def test_an_algorithm_that_chooses_otherwise_is_refused_and_the_old_file_stays():
    Path("policy.onnx").write_text("old")
    with pytest.raises(UsageError, match="chose otherwise than the graph for 64 of 64"):
        agilerl.export(Contrary(BOX, FOUR, seed=0), onnx="policy.onnx")
    assert Path("policy.onnx").read_text() == "old"


@slow
@pytest.mark.parametrize(
    ("twist", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda x: x.reshape(len(x), -1), "cannot be traced"),
        (lambda x: 10 * x - 10 * x.mean(0), "depends on the others in the batch"),
    ],
)
def test_a_network_that_no_graph_can_match_is_refused(twist, words, capfd):
    with pytest.raises(UsageError, match=words):
        agilerl.export(dqn(actor_network=Strange(twist)), onnx="policy.onnx")
    assert capfd.readouterr() == ("", "") and not Path("policy.onnx").exists()


def test_teams_and_bandits_are_refused():
    from agilerl.algorithms import IPPO, NeuralUCB

    team, bandit = IPPO([BOX] * 2, [FOUR] * 2), NeuralUCB(BOX, FOUR)
    for agent, words in ((team, "is a team"), (bandit, "is a bandit")):
        with pytest.raises(UsageError, match=f"{words}.*Use `agilerl.load`"):
            agilerl.export(agent, onnx="policy.onnx")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Say what to write, with --onnx or --onnx-masked"),
        ({"onxx": "a"}, "Did you mean 'onnx'"),
        ({"onnx": True}, "takes the path"),
        ({"onnx": "."}, "is a folder"),
        ({"onnx": "a", "onnx_masked": "./a"}, "a path of its own"),
        ({"onnx_masked": "a"}, "nothing to mask"),
        ({"onnx": "a", "encoder_cls": nn.Linear}, "already loaded"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(UsageError, match=words):
        agilerl.export(DDPG(BOX, LOPSIDED), **options)
    assert not list(Path().iterdir())


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"agilerl\[onnx\]"):
        agilerl.export(dqn(), onnx="policy.onnx")


@slow
def test_a_fresh_process_is_quiet_and_needs_no_onnxruntime():
    dqn().save_checkpoint("agent.pt")
    code = "import sys, agilerl; agilerl.export('agent.pt', onnx='policy.onnx');"
    sources = ROOT.glob("packages/*/src")
    done = python("-c", f"{code} print('onnxruntime' in sys.modules)", env=environment(*sources))
    assert (done.stdout, done.stderr) == ("False\n", "")
