"""One bandit: its arithmetic, its confidence, and its use as a service."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import NeuralTS, NeuralUCB
from agilerl.hpo.mutation import Mutations
from agilerl.wrappers.make_evolvable import MakeEvolvable
from agilerl_bandits.memory import Confidence, History
from support import assert_same

SPACES = spaces.Box(-1, 1, (4,)), spaces.Discrete(3)
ARMS = np.eye(4, dtype=np.float32)[:3]


def linear(weights, bias=0.0):
    layer = nn.Linear(len(weights[0]), len(weights))
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(weights))
        layer.bias.fill_(bias)
    return layer


def test_the_deviation_is_that_of_ridge_regression():
    """With width 1, g = [x, 1]. After x = 2, Z = 2I + ggᵀ = [[6, 2], [2, 3]], and det Z = 14."""
    confidence = Confidence.of(np.zeros((0, 1)), np.zeros(0, int), 1, lamb=2)
    gradients = confidence.gradients(np.array([[2.0], [-1.0]]))
    assert confidence.deviations(gradients) ** 2 == pytest.approx([5, 2])
    confidence.add(gradients[0], 0)
    assert confidence.deviations(gradients) ** 2 == pytest.approx([2 * 10 / 14, 2 * 13 / 14])


@pytest.mark.parametrize(("width", "outputs"), [(5, 1), (7, 3), (200, 2)])
def test_pull_by_pull_equals_all_at_once(width, outputs):
    rng = np.random.default_rng(width)
    features, pulled = rng.normal(size=(40, width)), rng.integers(outputs, size=40)
    stepwise = Confidence.of(features[:0], pulled[:0], outputs, 0.5)
    for gradient, output in zip(stepwise.gradients(features), pulled, strict=True):
        stepwise.add(gradient, output)
    expected = Confidence.of(features, pulled, outputs, 0.5).inverse
    assert stepwise.inverse == pytest.approx(expected, abs=1e-9)


def test_confidence_does_not_grow_with_the_network():
    sizes = []
    for width in (128, 2048):
        agent = NeuralUCB(*SPACES, net_config={"head_config": {"hidden_size": [width]}})
        agent.get_action(ARMS)
        sizes.append(agent._confidence.inverse.size)
    assert sizes == [129**2] * 2


def test_ucb_pulls_the_highest_bound():
    """Rewards 1 and 0.5. At first the spread is 1, so the deviations are |g|: √2 and √5."""
    for gamma, arm in ((0.37, 0), (0.39, 1)):  # 0.5 (1 - gamma) = (√5 - √2) gamma at 0.378
        network = linear([[-0.5]], bias=1.5)
        agent = NeuralUCB(
            spaces.Box(0, 2, (1,)), spaces.Discrete(2), actor_network=network, gamma=gamma
        )
        reward, deviation = agent.estimates([[1], [2]])
        assert [*reward, *deviation**2] == pytest.approx([1, 0.5, 2, 5])
        assert (agent.act([[1], [2]]), agent.get_action([[1], [2]])) == (0, arm)


def test_thompson_sampling_draws_around_the_estimate():
    agent = NeuralTS(*SPACES, gamma=0.5, seed=0)
    draws = np.array([agent.explore(np.array([1.0, 0]), np.array([0, 4.0])) for _ in range(4000)])
    assert [*draws.mean(0), *draws.std(0)] == pytest.approx([1, 0, 0, 2], abs=0.1)


def test_the_loss_is_squared_error_and_a_ridge():
    """Errors 1 and -3, and weights whose squares add up to 5."""
    space = spaces.Box(-1, 1, (2,))
    agent = NeuralUCB(space, spaces.Discrete(2), actor_network=linear([[1.0, 2.0]]), reg=0.1)
    assert agent.learn({"obs": np.eye(2), "reward": [[0], [5]]}) == pytest.approx(5.5)
    options = {"actor_network": linear([[1.0, 0.0], [0.0, 2.0]]), "shared_context": True}
    agent = NeuralTS(space, spaces.Discrete(2, start=4), reg=0.1, **options)
    batch = {"obs": np.ones((2, 2)), "action": [4, 5], "reward": [0, 5]}
    assert agent.learn(batch) == pytest.approx(5.5)


def experienced(**options):
    """It has pulled only the first arm."""
    agent = NeuralUCB(*SPACES, seed=0, **options)
    for _ in range(200):
        agent.get_action(ARMS, action_mask=[1, 0, 0])
    return agent


def test_confidence_survives_cloning_and_reloading():
    agent = experienced()
    agent.save_checkpoint("agent.pt")
    restored = NeuralUCB(*SPACES)
    restored.load_checkpoint("agent.pt")
    twins = [agent.clone(), agilerl.load("agent.pt"), restored, pickle.loads(pickle.dumps(agent))]
    before = copy.deepcopy(agent.state_dict())
    for twin in twins:
        assert_same(twin.estimates(ARMS), agent.estimates(ARMS))
        for _ in range(20):
            twin.get_action(ARMS)
        assert_same(twin.state_dict(), twins[0].state_dict(), equal_nan=True)
    assert_same(agent.state_dict(), before, equal_nan=True)


@pytest.mark.parametrize(
    "weights", [(1, 0, 0, 0, 0), (1, 1, 0, 0, 0), (0, 0, 1, 0, 0), (0, 0, 0, 1, 0)]
)
def test_confidence_survives_mutation(weights):
    """n pulls of one context leave it a variance below 1 / n, in any features."""
    agent, mutations = experienced(), Mutations(0, *weights, rand_seed=0)
    for _ in range(6):
        (agent,) = mutations.mutation([agent])
        deviation = agent.estimates(ARMS)[1]
        assert deviation[0] == pytest.approx(200**-0.5, rel=0.02)
        assert deviation[1:].min() > 2 * deviation[0]


def test_a_new_ridge_or_width_takes_effect_at_once():
    agent = experienced()
    agent.lamb = 0.25
    assert agent.estimates(ARMS)[1][0] == pytest.approx(0.5 * 200**-0.5, rel=0.02)
    assert agent.actor.head.remove_node(numb_new_nodes=8)
    assert agent.estimates(ARMS)[1][0] == pytest.approx(0.5 * 200**-0.5, rel=0.02)


def test_history_keeps_the_newest_and_copies_stay_apart():
    rng, pairs, numbers = np.random.default_rng(0), [(History(), [])], itertools.count()
    for _ in range(300):
        history, expected = pairs[rng.integers(len(pairs))]
        new, limit = [next(numbers) for _ in range(rng.integers(1, 9))], int(rng.integers(4, 30))
        history.add({"obs": np.array(new), "reward": np.array(new, float)}, limit)
        expected[:] = (expected + new)[-limit:]
        if rng.random() < 0.1:
            pairs.append((History(), list(expected)))
            pairs[-1][0].load_state_dict(history.state_dict())
    for history, expected in pairs:
        assert history["obs"].tolist() == history["reward"].tolist() == expected


@pytest.mark.parametrize("kind", [NeuralUCB, NeuralTS])
def test_a_masked_arm_is_never_pulled(kind):
    agent, rng = kind(SPACES[0], spaces.Discrete(3, start=5), gamma=10), np.random.default_rng(0)
    for step in range(40):
        mask = rng.permutation([1, 0, rng.integers(2)])
        if step == 30:
            agent.actor.head.output.weight.data[:] = torch.nan
        for arm in (
            agent.get_action(ARMS, mask),
            agent.act(ARMS, mask),
            agent.pull(ARMS, mask).arm,
        ):
            assert mask[arm - 5]


@pytest.mark.parametrize("kind", [NeuralUCB, NeuralTS])
def test_a_new_arm_is_tried_though_the_old_ones_pay_well(kind):
    agent = kind(*SPACES, shared_context=True, seed=0, lr=0.01, batch_size=4, learn_step=1)
    for _ in range(60):
        agent.report(agent.pull(ARMS[0], [1, 1, 0]), 8)
    assert 2 in [agent.pull(ARMS[0]).arm for _ in range(10)]


def test_a_replayed_reward_counts_once_toward_the_spread():
    """25 rewards of variance 0, beside 100 imagined ones of variance 1."""
    agent = NeuralUCB(*SPACES)
    for _ in range(25):
        agent.get_action(ARMS)
    agent.learn({"obs": np.zeros((3000, 4)), "reward": np.zeros(3000)})
    assert agent._reward_std() ** 2 == pytest.approx(0.8)


def test_out_of_training_mode_nothing_is_explored_or_counted():
    agent = NeuralTS(*SPACES, gamma=100)
    agent.set_training_mode(False)
    before = agent.state_dict()
    assert {agent.get_action(ARMS) for _ in range(10)} == {agent.act(ARMS)}
    assert_same(agent.state_dict(), before)


@pytest.mark.parametrize("kind", [NeuralUCB, NeuralTS])
@pytest.mark.parametrize("unit", [1, 5000])
def test_a_service_learns_from_late_rewards_in_any_order(kind, unit):
    agent, rng = kind(*SPACES, shared_context=True, seed=0, learn_step=1), np.random.default_rng(0)
    for _ in range(5):
        cues = rng.integers(3, size=30)
        pulls = [agent.pull(ARMS[cue]) for cue in cues]
        agent.save_checkpoint("agent")
        agent = agilerl.load("agent")
        assert agent.pending == [pull.id for pull in pulls]
        for i in rng.permutation(30):
            agent.report(pulls[i].id, unit * (pulls[i].arm == cues[i]))
    assert [agent.act(cue) for cue in ARMS] == [0, 1, 2] and not agent.pending
    assert agent.estimates(ARMS[1])[0] == pytest.approx([0, unit, 0], abs=0.25 * unit)


def test_a_reloaded_service_goes_on_exactly_whoever_watches():
    def serve(agent, numbers, watched=False):
        for number in numbers:
            agent.pull(np.roll(ARMS, number, 1), id=number)
            if watched:
                agent.estimates(ARMS)
            if number % 2:
                agent.report(number - 1, number % 3)
        return agent

    straight = serve(NeuralTS(*SPACES, seed=1, history_size=25), range(40))
    serve(NeuralTS(*SPACES, seed=1, history_size=25), range(21)).save_checkpoint("agent")
    resumed = serve(agilerl.load("agent"), range(21, 40), watched=True)
    states = [agent.state_dict() for agent in (straight, resumed)]
    assert_same(*states, equal_nan=True)


def test_each_reward_counts_once_and_for_its_own_pull():
    agent = NeuralUCB(*SPACES, history_size=3)
    agent.save_checkpoint("before")
    first, *rest = (agent.pull(ARMS) for _ in range(4))
    agent.report(rest[1], True)
    assert agent.history["reward"].nan_to_num(-1).tolist() == [-1, 1, -1]
    restarted = agilerl.load("before")
    restarted.pull(ARMS)
    for who, pull in ((agent, first), (agent, rest[1]), (restarted, first)):
        with pytest.raises(ValueError, match="No pull with the id"):
            who.report(pull.id, 1)
    with pytest.raises(ValueError, match="reward must be finite"):
        agent.report(rest[0].id, float("nan"))
    with pytest.raises(ValueError, match="still awaits"):
        agent.pull(ARMS, id=rest[0].id)
    assert agent.pending == [rest[0].id, rest[2].id]


def test_threads_may_share_an_agent():
    agent = NeuralUCB(*SPACES, learn_step=1)

    def request(number):
        agent.report(agent.pull(ARMS, id=number), number)
        if number % 10 == 0:
            agent.save_checkpoint("agent")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(request, range(40)))
    assert sorted(agent.history["reward"].tolist()) == list(range(40)) and agent.updates == 40


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, ()),
        spaces.Box(-1, 1, (1,)),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
        spaces.Discrete(4, start=2),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(3),
    ],
    ids=str,
)
def test_any_array_is_a_context(space, shared):
    agent = NeuralTS(space, spaces.Discrete(2), shared_context=shared, batch_size=2, learn_step=1)
    for _ in range(18):
        context = space.sample() if shared else [space.sample(), space.sample()]
        assert np.isfinite(agent.report(agent.pull(context), 1))
    assert agent.act(context) in (0, 1)


def test_a_converted_network_has_a_last_layer():
    network = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    agent = experienced(actor_network=MakeEvolvable(network, torch.zeros(1, 4)))
    assert agent._confidence.width == 6


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return (x * self.weight).sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: NeuralUCB(SPACES[0], SPACES[0]), "Discrete action space"),
        (lambda a: NeuralUCB(spaces.Dict(x=SPACES[0]), SPACES[1]), "FlattenObservation"),
        (lambda a: NeuralUCB(*SPACES, actor_network=Total()), "end in a Linear"),
        (lambda a: NeuralUCB(*SPACES, lamb=0), "lamb must be above 0"),
        (lambda a: a.get_action(ARMS[0]), "shared_context=True"),
        (lambda a: a.get_action(ARMS[:2]), r"shape \(3, 4\), not \(2, 4\)"),
        (lambda a: a.get_action(ARMS * np.nan), "NaN or infinity"),
        (lambda a: a.get_action({"x": 1}), "trained on a table"),
        (lambda a: a.get_action(ARMS, [0, 0, 0]), "no legal arm"),
        (lambda a: a.get_action(ARMS, [0, 2]), "a 0 or 1 for each of 3"),
        (lambda a: a.learn({"obs": ARMS}), "obs, reward"),
        (lambda a: a.learn({"obs": ARMS, "reward": [1]}), "pulled arms' contexts"),
        (lambda a: a.learn({"obs": ARMS, "reward": [1, np.inf, 0]}), "reward holds NaN"),
        (lambda a: a.pull(ARMS, id=(1, 2)), "An id is text"),
        (
            lambda a: a.load_state_dict(NeuralUCB(*SPACES, shared_context=True).state_dict()),
            "differ",
        ),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    agent = NeuralUCB(*SPACES)
    before = agent.state_dict()
    with pytest.raises(ValueError, match=message):
        call(agent)
    assert_same(agent.state_dict(), before)
