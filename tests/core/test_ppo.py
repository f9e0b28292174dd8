import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torch import nn

import agilerl
import agilerl.testing
from agilerl.algorithms import PPO
from agilerl.compat.rollouts import listed_rollout
from agilerl.data.rollout import Rollout
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.networks.distributions import Distribution, Reading
from agilerl.rollouts.on_policy import collect_rollouts, collect_rollouts_recurrent
from agilerl.training.train_on_policy import train_on_policy
from agilerl.utils.utils import create_population, make_vect_envs
from support import BOX, SMALL_RUN, Counter, Masked, assert_same

SAME_STEP = {"autoreset_mode": AutoresetMode.SAME_STEP}


def constant(*values):
    network = nn.Linear(1, len(values))
    with torch.no_grad():
        network.weight.zero_(), network.bias.copy_(torch.tensor(values))
    return network


def tabular(logits, value, actions=None, **values):
    actions = actions or spaces.Discrete(len(logits))
    networks = {"actor_network": constant(*logits), "critic_network": constant(value)}
    return PPO(Counter.observation_space, actions, **networks, seed=0, **values)


def returns(agent, rollout):
    rates = np.array([agent.gamma]), np.array([agent.gae_lambda])
    return (rollout.advantages(*rates) + rollout.value)[rollout.owner == 0].tolist()


def lists(rewards, dones, next_done=0, values=None):
    zeros = [0] * len(rewards)
    return [[0.0]] * len(rewards), zeros, zeros, rewards, dones, values or zeros, [0.0], next_done


def first_ratios(agent, *experiences):
    """The divergence of the stored log-probabilities from those that learning recomputes."""
    errors, update = [], agent.learner.update
    agent.learner.update = lambda batch: errors.append(result := update(batch)) or result
    agent.learn(*experiences)
    return errors[0][1]


def test_returns_stop_at_an_episodes_end():
    agent = tabular([0, 0], 0, gamma=1, gae_lambda=1)
    rollout = listed_rollout(agent, lists([0, 0, 1, 0, 5, 0], [0, 0, 0, 1, 0, 0]))
    assert returns(agent, rollout) == [1, 1, 1, 5, 5, 0]


@pytest.mark.parametrize(("next_done", "expected"), [(0, [3.25, 7]), (1, [2, 2])])
def test_advantages_by_hand(next_done, expected):
    # Errors: 1 + 0.5 * 2 - 4 = -2, and 2 + 0.5 * 10 - 2 = 5, or 0 at an end.
    agent = tabular([0, 0], 10, gamma=0.5, gae_lambda=0.5)
    assert (
        returns(agent, listed_rollout(agent, lists([1, 2], [0, 0], next_done, [4, 2]))) == expected
    )


class Ending(Counter):
    def __init__(self, terminated, truncated):
        super().__init__()
        self.flags = terminated, truncated

    def step(self, action):
        return np.ones(1, np.float32), 1.0, *self.flags, {}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("flags", "target"), [((0, 1), 10), ((1, 0), 1), ((1, 1), 1)])
def test_episode_ends_in_every_autoreset_mode(flags, target, mode):
    agent = tabular([0, 0], 0, gamma=0.9, learn_step=7)
    agent.critic.weight.data.fill_(10)  # so only the episode's last observation is worth 10
    env = SyncVectorEnv([lambda: Ending(*map(bool, flags))] * 2, autoreset_mode=mode)
    collect_rollouts(agent, gymnasium.vector.VectorWrapper(env))
    assert returns(agent, agent.scratch["rollout"]) == pytest.approx([target] * 7)


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
@pytest.mark.parametrize("recurrent", [False, True])
def test_lists_bootstrap_at_a_truncation_where_the_arrays_tell_of_it(recurrent, terminated, target):
    agent = PPO(Counter.observation_space, Counter.action_space, gamma=0.9, recurrent=recurrent)
    agent.critic.head.output.weight.data.zero_(), agent.critic.head.output.bias.data.fill_(10)
    env = make_vect_envs(make_env=lambda: Ending(terminated, True))
    first, second = env.reset()[0], env.step([0])[0]
    action, log_prob, *_ = agent.get_action(first)
    experiences = [first], [action], [log_prob], [[1]], [[0]], [[0]], second, [1]
    assert returns(agent, listed_rollout(agent, experiences)) == pytest.approx([target])


def test_a_masked_action_has_no_probability_when_acting_or_learning():
    agent, obs = tabular([0, 0, 0], 0), np.zeros((400, 1))
    action, log_prob, entropy, value = agent.get_action(obs, action_mask=[1, 1, 0])
    assert set(action) == {0, 1}
    assert np.exp(log_prob) == pytest.approx(0.5)
    assert entropy == pytest.approx(math.log(2))
    zeros = [np.zeros(400)]
    experiences = [obs], [action], [log_prob], [action * 1.0], zeros, [value], obs, zeros[0]
    assert first_ratios(agent, experiences).abs().max() < 1e-9
    assert agent.is_finite()


def test_a_wide_policy_acts_legally_and_learning_recomputes_its_probabilities():
    agent = tabular([0.3], 0, spaces.Box(-1, 1, (1,)), action_std_init=math.log(5))
    action, log_prob, _, value = agent.get_action(obs := np.zeros((2000, 1)))
    assert (action.min(), action.max()) == (-1, 1)
    at_top = action[:, 0] == 1
    assert np.exp(log_prob[at_top]) == pytest.approx(0.4443, abs=2e-4)  # P(z > 0.14)
    assert at_top.mean() == pytest.approx(0.4443, abs=0.03)
    zeros = [np.zeros(2000)]
    experiences = [obs], [action], [log_prob], zeros, zeros, [value], obs, zeros[0]
    assert first_ratios(agent, experiences).abs().max() < 1e-6


def test_a_mixed_distribution_agrees_with_torchs():
    parts = [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 10, (1,))]
    distribution, output = Distribution(spaces.Tuple(parts)), torch.randn(1, 8) * 0.2
    reading = Reading(output, torch.ones(1, 7, dtype=torch.bool), torch.tensor([-1.0]))
    log_prob, entropy = distribution.score(reading, torch.tensor([[1, 2, 0, 1, 6.0]]))
    known = torch.distributions
    factors = [known.Categorical(logits=x) for x in (output[0, :2], output[0, 2:5])]
    factors += [
        known.Bernoulli(logits=output[0, 5:7]),
        known.Normal(5 + 5 * output[0, 7], 5 / math.e),
    ]
    values = map(torch.tensor, (1, 2, [0.0, 1.0], 6.0))
    assert_same(
        log_prob[0],
        sum(f.log_prob(v).sum() for f, v in zip(factors, values, strict=True)),
        atol=1e-5,
    )
    assert_same(entropy[0], sum(factor.entropy().sum() for factor in factors), atol=1e-5)


def test_sampling_follows_the_probabilities_and_every_parts_mask():
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
    agent = tabular([0, math.log(3), 0, 0, 9, math.log(4), 9], 0, space)
    (choices, bits), *_ = agent.get_action(np.zeros((4000, 1)), [1, 1, 1, 1, 0, 1, 0])
    assert [*choices.mean(0), *bits.mean(0)] == pytest.approx([0.75, 0.5, 0.8, 0], abs=0.025)
    with pytest.raises(ValueError, match="no legal action"):
        agent.get_action([0.0], [0, 0, 1, 1, 1, 1, 1])


@pytest.mark.parametrize(("hold", "length", "same"), [(1, 500, 0.5), (5, 500, 0.9), (5, 1, 0.5)])
def test_noise_is_held_within_an_episode(hold, length, same):
    """A fair coin is thrown again on 1 step in `hold`, and then repeats itself half of the time."""
    agent = tabular([0, 0], 0, noise_hold=hold)
    collect_rollouts(agent, SyncVectorEnv([lambda: Counter(length)] * 32, **SAME_STEP), 500)
    actions = agent.scratch["rollout"].fields["action"]
    assert (actions[1:] == actions[:-1]).mean() == pytest.approx(same, abs=0.03)
    assert actions.mean() == pytest.approx(0.5, abs=0.07)


def test_the_clipped_loss_by_hand():
    agent = tabular([0, 0], 3, clip_coef=0.2, vf_coef=0.5, ent_coef=0.1)
    batch = {"obs": [[0.0]] * 2, "action": [[0.0]] * 2, "mask": [[True, True]] * 2}
    batch |= {"log_prob": [math.log(0.25)] * 2, "advantage": [1.0, -1.0], "target": [1.0, 1.0]}
    losses, _ = agent.learner.update({name: torch.tensor(value) for name, value in batch.items()})
    # The ratio is 2: a gain is clipped to 1.2, and a loss is not.
    assert losses["loss"] == pytest.approx((-1.2 + 2) / 2 + 0.5 * 0.5 * 4 - 0.1 * math.log(2))


@pytest.mark.parametrize("limit", [1.0, 0.1])
def test_a_written_gradient_limit_shows_in_the_next_step(limit):
    agent = tabular([0, 0], 100, update_epochs=1)
    agent.max_grad_norm = limit
    agent.learn(lists([0, 0], [1, 1], 1))
    means = [
        m[0].flatten() for slot in agent.learner.optimizer_state.values() for m in slot.values()
    ]
    assert torch.cat(means).norm() == pytest.approx(0.1 * limit)


def test_target_kl_ends_the_epochs_early():
    updates = []
    for limit in (None, 1e-5):
        agent = PPO(BOX, spaces.Discrete(2), seed=0, learn_step=64, batch_size=16, target_kl=limit)
        collect_rollouts(agent, agilerl.testing.Probe(BOX, spaces.Discrete(2)))
        agent.learn()
        updates.append(agent.updates)
    assert updates == [40, 4]


class Alternating(Counter):
    """Episodes of 3 and 5 steps in turn."""

    length = 5

    def __init__(self):
        self.truncate, self.steps_taken = False, 0

    def reset(self, **options):
        self.length = 8 - self.length
        return super().reset(**options)


def test_memory_carries_across_rollouts_and_clears_only_where_an_episode_ended():
    spaces_ = Counter.observation_space, Counter.action_space
    agent, env = PPO(*spaces_, recurrent=True, learn_step=4, max_seq_len=3, seed=0), Alternating()
    fields = []
    for _ in range(3):
        collect_rollouts_recurrent(agent, env)
        fields.append(agent.scratch["rollout"].fields)
    state, obs = (np.concatenate([f[name][:, 0] for f in fields]) for name in ("state", "obs"))
    assert obs[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 0]
    assert (~state.any(1)).nonzero()[0].tolist() == [0, 3, 8, 11]
    assert_same(state[4:6], state[1:3])
    assert first_ratios(agent).abs().max() < 1e-6


class Recall(gymnasium.Env):
    """Shows a sign, then nothing, and pays for naming it two steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer, self.time = int(self.np_random.integers(2)), 0
        return np.full(1, 2 * self.answer - 1, np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == 3
        return np.zeros(1, np.float32), float(over and action == self.answer), over, False, {}


def test_a_recurrent_agent_remembers():
    values = {"recurrent": True, "learn_step": 128, "lr": 3e-3, "max_seq_len": 4}
    options = {"steps": 5000, "population": 1, "seed": 0, "target": 0.99, "engine": "plain"}
    settings = {"training.evo_steps": 256}
    run = agilerl.train(
        "PPO", Recall, hyperparameters=values, settings=settings, progress=False, **options
    )
    agent = agilerl.load(run.out)
    for answer in (1, 0):
        agent.reset_memory()
        assert [agent.act([x]) for x in (2 * answer - 1, 0, 0)][-1] == answer


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_hand_written_loop_with_masks_and_nested_observations(recurrent):
    def make():
        space = spaces.Dict(time=Counter.observation_space)
        return gymnasium.wrappers.TransformObservation(Masked(3), lambda x: {"time": x}, space)

    env = make_vect_envs(make_env=make, num_envs=2)
    agent = PPO(env.single_observation_space, env.single_action_space, recurrent=recurrent, seed=0)
    (obs, info), done, state, steps = env.reset(seed=0), np.zeros(2), None, []
    for _ in range(7):
        action, log_prob, _, value, *more = agent.get_action(obs, info["action_mask"], state)
        after, reward, ended, _, info = env.step(action)
        steps.append((obs, action, log_prob, reward, done, value))
        obs, done, state = after, ended, more[0] * ~ended[:, None] if more else None
    experiences = *map(list, zip(*steps, strict=True)), obs, done
    assert first_ratios(agent, experiences).abs().max() < 1e-6


@pytest.mark.parametrize(("lanes", "wrapped"), [(2, False), (5, False), (5, True), (1, True)])
def test_train_on_policy_gives_each_member_its_transitions_and_updates(lanes, wrapped):
    inner = SyncVectorEnv([lambda: Masked(7)] * lanes)
    spaces_ = inner.single_observation_space, inner.single_action_space
    values = {"LEARN_STEP": 20, "BATCH_SIZE": 8, "UPDATE_EPOCHS": 2}
    pop = create_population("PPO", None, values, *spaces_, population_size=3, num_envs=lanes)
    pop[2].learn_step = 40
    env = RecordEpisodeStatistics(inner) if wrapped else inner
    pop, fitness = train_on_policy(
        env, "masked", "PPO", pop, max_steps=80, evo_steps=40, verbose=False
    )
    assert fitness == [[7] * 3] * 2
    assert [(m.steps[-1], m.updates) for m in pop] == [(80, 24), (80, 24), (80, 20)]


def test_train_on_policy_evolves():
    env = make_vect_envs("CartPole-v1", 4)
    spaces_ = env.single_observation_space, env.single_action_space
    pop = PPO.population(3, *spaces_, learn_step=32, update_epochs=1, seed=0)
    evolution = {
        "tournament": TournamentSelection(2, True, 3),
        "mutation": Mutations(0, 1, 0.5, 1, 1, 1),
    }
    pop, fitness = train_on_policy(
        env, "pole", "PPO", pop, max_steps=128, evo_steps=32, verbose=False, **evolution
    )
    assert [member.fitness[-1] for member in pop] == fitness[-1]
    assert max(member.index for member in pop) > 2


def test_a_nan_reward_costs_only_its_own_episode(caplog):
    agent = tabular([0, 0], 0)
    agent.learn(lists([1, math.nan, 0, 1], [0, 0, 1, 0]))
    assert agent.is_finite() and agent.updates == 10
    assert "left out" in caplog.text


@pytest.mark.parametrize("kind", ["native", "envpool"])
def test_a_run_on_a_fast_environment_resumes_exactly(kind):
    pytest.importorskip("envpool") if kind == "envpool" else None
    settings = SMALL_RUN | {"environment.vectorization": kind, "training.evo_steps": 50}
    settings |= {"update_epochs": 2, "training.eval_steps": 30}
    options = {"population": 2, "seed": 0, "settings": settings, "progress": False}
    straight = agilerl.train("PPO", "CartPole-v1", steps=300, **options)
    stopped = agilerl.train("PPO", "CartPole-v1", steps=100, **options)
    assert_same(agilerl.resume(stopped.out, steps=300, progress=False).journal, straight.journal)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hyperparameters": {"max_seq_len": (2, 8)}}, "cannot be searched"),
        ({"settings": {"replay_buffer.max_size": 10}}, "on-policy"),
        ({"dataset": "data.npz"}, "on-policy"),
        ({"hyperparameters": {"recurrent": True}, "actor_network": nn.Linear(4, 2)}, "encoder_cls"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        agilerl.train("PPO", "CartPole-v1", **options)


def test_what_shapes_the_networks_cannot_be_written_and_an_empty_learn_is_refused():
    agent = tabular([0, 0], 0)
    with pytest.raises(ValueError, match="used in building"):
        agent.recurrent = True
    with pytest.raises(ValueError, match="collect_rollouts"):
        agent.learn()


def test_a_loaded_agent_acts_with_a_memory_of_its_own_size():
    config = {"encoder_config": {"hidden_state_size": 20}}
    agent = PPO(BOX, BOX, recurrent=True, net_config=config)
    agent.save_checkpoint("agent")
    assert_same(*(each.act(np.ones(5)) for each in (PPO.load("agent"), agent)))


def test_an_actor_that_ends_in_a_softmax_gets_a_warning():
    with pytest.warns(UserWarning, match="softmax"):
        PPO(BOX, spaces.Discrete(2), actor_network=nn.Sequential(nn.Linear(5, 2), nn.Softmax(1)))


def test_whole_number_actions_have_the_probabilities_with_which_they_are_drawn():
    agent = tabular([0.2], 0, spaces.Box(0, 3, (1,), np.int64), action_std_init=0)
    action, log_prob, *_ = agent.get_action(np.zeros((4000, 1)))
    _, first, counts = np.unique(action, return_index=True, return_counts=True)
    assert np.exp(log_prob[first]).sum() == pytest.approx(1, abs=1e-5)
    assert np.exp(log_prob[first]) == pytest.approx(counts / 4000, abs=0.02)


@pytest.mark.parametrize("logit", [-1e10, -math.inf, math.nan])
def test_a_diverged_policy_still_obeys_the_mask(logit):
    assert tabular([logit] * 3, 0).act([0.0], [0, 1, 0]) == 1


def test_an_infinite_observation_harms_no_member():
    def make(scale):
        space = Counter.observation_space
        spoil = lambda x: np.where(x == 3, np.float32(scale), x)  # noqa: E731
        return lambda: gymnasium.wrappers.TransformObservation(Counter(9), spoil, space)

    env = SyncVectorEnv([make(3), make(np.inf)])
    options = {"net_config": {"encoder_config": {"activation": "Tanh"}}, "update_epochs": 1}
    spaces_ = env.single_observation_space, env.single_action_space
    pop = [PPO(*spaces_, batch_size=size, **options) for size in (4, 8)]
    pop, _ = train_on_policy(env, "", "", pop, max_steps=4, verbose=False, engine="stacked")
    assert [(m.index, m.updates, m.is_finite()) for m in pop] == [(0, 1, True), (1, 1, True)]


def test_no_sequence_spans_a_step_that_is_left_out():
    owner = np.array([[0], [0], [-1], [0], [0], [0], [0]])
    rollout = Rollout({}, owner, *[None] * 4)
    assert rollout.sequences(0, np.arange(7)[:, None] != 4, 4).tolist() == [
        [0, 1, 3, -1],
        [5, 6, -1, -1],
    ]


def test_another_agent_does_not_inherit_a_memory():
    env, spaces_ = Counter(9), (Counter.observation_space, Counter.action_space)
    for agent in [PPO(*spaces_, recurrent=True, learn_step=2) for _ in range(2)]:
        collect_rollouts(agent, env)
        assert agent.scratch["rollout"].fields["state"].any(2).ravel().tolist() == [False, True]
