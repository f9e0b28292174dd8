"""Defaults that follow the spaces and the budget."""

import logging
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import agilerl
from agilerl.algorithms import DDPG, DQN, PPO, SAC, TD3, RainbowDQN, critics, td3
from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.recipes import Problem
from agilerl.batch import ReplayBatch
from agilerl.errors import UsageError
from agilerl.testing import check_learns
from support import assert_same, assert_same_runs, quick, random_batch, with_slow

JOINTS, FOUR, WIDE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.Box(-9, 9, (17,))


class Noise(gymnasium.Env):
    """Random observations, for episodes of five steps."""

    def __init__(self, observations=WIDE, actions=JOINTS):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), float(np.sum(action)), self.time == 5, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def stored(run):
    return yaml.safe_load((run.out / "config.yaml").read_text())


def defaults(kind):
    return {name: field.default for name, field in declared(kind).items()}


def test_a_run_follows_the_recipe_prints_it_and_stores_it(caplog):
    with caplog.at_level(logging.INFO, "agilerl"):
        run = quick("SAC", Noise, 140)
    agent, config = run.best, stored(run)
    assert (agent.num_atoms, agent.batch_size, agent.standardise) == (51, 128, True)
    assert agent.critic_1(torch.zeros(2, 17), torch.zeros(2, 3)).shape == (2, 51)
    assert "num_atoms=51" in caplog.text and "latent_dim=128" in caplog.text
    assert config["network"]["latent_dim"] == 128
    assert config["algorithm"].items() >= {"num_atoms": 51, "anneal_lr": True}.items()
    assert_same(agilerl.load(run.out).state_dict(), agent.state_dict())


def test_a_small_problem_keeps_the_declared_defaults_unless_asked():
    run = quick("SAC", "Pendulum-v1", 20)
    assert run.best.hyperparameters() == defaults(SAC) and not stored(run)["network"]
    assert quick("SAC", "Pendulum-v1", 20, {"training.recipe": True}).best.num_atoms == 51


@pytest.mark.parametrize(
    "options", [{"network": {"latent_dim": 32}}, {"settings": {"training.recipe": False}}]
)
def test_ones_own_network_gets_the_textbook_algorithm(options):
    assert quick("SAC", Noise, 20, **options).best.hyperparameters() == defaults(SAC)


def test_the_recipe_may_lie_beneath_ones_own_network():
    network = {"head_config": {"hidden_size": [24]}}
    agent = quick("TD3", Noise, 20, {"training.recipe": True}, network=network).best
    assert (agent.num_atoms, agent.actor.latent_dim, agent.actor.head.widths) == (51, 128, [24])
    assert agent.actor.head.layer_norm


@pytest.mark.parametrize(
    "network",
    [
        {"simba": True},
        {"encoder_cls": "resnet"},
        {"encoder_config": {"hidden_size": [8]}},
        {"encoder_config": {"channel_size": [4], "kernel_size": [2], "stride_size": [1]}},
        {"latent_dim": 200},
    ],
)
def test_ones_own_encoder_or_size_displaces_what_would_not_fit_it(network):
    task, settings = lambda: Noise(IMAGES[1], FOUR), {"training.recipe": True}
    agent = quick("DQN", task, 5, settings, network=network).best
    assert agent.anneal_lr and agent.actor.max_latent_dim >= agent.actor.latent_dim


def test_the_champions_schedule_replays_the_annealed_step_sizes():
    run = quick("SAC", Noise, 20)
    sizes = [row["members"][0]["metrics"]["annealed_lr_actor"] for row in run.journal]
    assert sizes == pytest.approx([9e-4, 7e-4, 5e-4, 3e-4, 1e-4]) and run.best.progress == 0
    again = agilerl.train(run.out / "schedule.yaml", Noise, progress=False)
    replayed = [row["members"][0]["hyperparameters"]["lr_actor"] for row in again.journal]
    assert replayed == sizes[: len(replayed)] and not again.best.anneal_lr


@pytest.mark.parametrize("follows", [False, True])
def test_a_critics_best_action_depends_on_the_image(follows):
    space = IMAGES[4]
    network = SAC.recipe(Problem(space, JOINTS, 1000, 1, 16)).network if follows else None
    agent, action = SAC(space, JOINTS, net_config=network, seed=0), torch.zeros(2, 3)
    images = agent.preprocess_observation(np.stack([space.low, space.high]))
    agent.critic_1(images, action.requires_grad_()).sum().backward()
    assert not torch.allclose(*action.grad)


def test_a_loaded_agent_learns_by_the_saved_ones_loss():
    agent = TD3(WIDE, JOINTS, seed=0)
    agent.load_state_dict(TD3(WIDE, JOINTS, smooth_actor=True, seed=0).state_dict())
    assert agent.learner.phases[1].loss is td3.smooth_actor_loss


def test_setting_a_hyperparameter_that_was_unset_takes_effect_on_a_resume():
    run = quick("PPO", "CartPole-v1", 20, hyperparameters={"update_epochs": 1})
    config = stored(run)
    config["algorithm"]["target_kl"] = 0.5
    (run.out / "config.yaml").write_text(yaml.safe_dump(config))
    last = agilerl.resume(run.out, steps=24, progress=False).journal[-1]
    assert last["members"][0]["hyperparameters"]["target_kl"] == 0.5


def test_what_is_given_comes_first():
    given = {"lr_actor": 3e-4, "batch_size": 16, "rescale": False, "n_step": (4, 6)}
    run = quick("SAC", Noise, 20, hyperparameters=given)
    agent = run.best
    assert (agent.lr_actor, agent.batch_size, agent.n_step, agent.num_atoms) == (3e-4, 16, 5, 51)
    assert not agent.anneal_lr and not agent.standardise
    assert stored(run)["mutation"]["rl_hp_selection"]["n_step"]["min"] == 4


def test_a_stored_run_keeps_its_settings_with_another_budget():
    run = quick("SAC", Noise, 20, {"training.recipe": False})
    config = stored(run)
    for name in ("num_atoms", "standardise", "anneal_lr", "pessimism"):
        del config["algorithm"][name]  # as in a manifest from before these existed
    (run.out / "config.yaml").write_text(yaml.safe_dump(config))
    again = agilerl.train(run.out / "config.yaml", Noise, progress=False)
    longer = agilerl.resume(run.out, steps=40, task=Noise, progress=False)
    assert again.best.hyperparameters() == longer.best.hyperparameters() == defaults(SAC)


def test_a_stopped_run_resumes_exactly_and_its_config_repeats_it():
    def stop(row):
        if row["generation"] == 3:
            raise KeyboardInterrupt

    options = {"population": 2, "hyperparameters": {"batch_size": 8, "learn_step": 4}}
    whole = quick("SAC", Noise, 100, **options)
    with pytest.raises(KeyboardInterrupt):
        quick("SAC", Noise, 100, out="cut", callback=stop, **options)
    assert_same_runs(agilerl.resume("cut", task=Noise, progress=False).out, whole.out)
    assert_same_runs(agilerl.train(whole.out / "config.yaml", Noise, progress=False).out, whole.out)


def test_a_recipe_is_refused_where_there_is_none():
    with pytest.raises(UsageError, match="CQN has no recipe"):
        quick("CQN", "CartPole-v1", 20, {"training.recipe": True})


IMAGES = [
    spaces.Box(0, 1, (10, 10, 4), bool),
    spaces.Box(0, 255, (3, 7, 7), np.uint8),
    spaces.Box(0, 5, (9, 8), np.uint8),
    spaces.Box(-1, 1, (2, 3, 16)),
    spaces.Box(0, 255, (4, 84, 84), np.uint8),
    spaces.Dict(a=spaces.Box(0, 255, (7, 7, 3), np.uint8), b=spaces.Box(0, 1, (2, 5, 5)), c=FOUR),
]


@pytest.mark.parametrize("kind", [DQN, RainbowDQN, DDPG, TD3, SAC, PPO])
def test_every_recipe_builds_with_values_inside_its_ranges(kind):
    rng = np.random.default_rng(0)
    for space in (WIDE, spaces.Box(-1, 1, (400,)), *IMAGES):
        actions, members = FOUR if issubclass(kind, DQN) else JOINTS, int(rng.choice([1, 8, 64]))
        recipe = kind.recipe(Problem(space, actions, int(10 ** rng.uniform(1, 9)), members, 16))
        agent = kind(space, actions, net_config=recipe.network, **recipe.hyperparameters)
        agent.hp_config = dict(agent.hp_config) | dict(recipe.ranges)
        assert all(getattr(agent, name) in allowed for name, allowed in agent.hp_config.items())
        assert actions.contains(agent.act(space.sample()))


def test_sizes_follow_the_budget_and_the_spaces():
    def chosen(steps, space=WIDE):
        recipe = SAC.recipe(Problem(space, JOINTS, steps, 1, 16))
        return recipe.hyperparameters["learn_step"], recipe.network["latent_dim"]

    assert [chosen(n) for n in (50_000, 300_000, 10**7)] == [(0.5, 128), (1, 128), (4, 256)]
    assert chosen(300_000, spaces.Box(-1, 1, (376,))) == (1, 256)


@pytest.mark.parametrize(("anneal", "step"), [(False, 0.01), (True, 0.0025)])
def test_the_step_size_falls_with_the_budget(anneal, step):
    agent = DQN(spaces.Box(-1, 1, (5,)), FOUR, lr=0.01, anneal_lr=anneal, seed=0)
    agent.progress, before = 0.75, agent.actor.head.output.bias.detach().clone()
    agent = agent.clone()
    agent.learn(random_batch())
    # Adam's first step is the step size, whatever the gradient.
    assert (agent.actor.head.output.bias - before).abs().max().item() == pytest.approx(step, 1e-3)


@pytest.mark.parametrize("engine", with_slow(["stacked", "compiled"], "compiled"))
def test_the_fast_paths_follow_a_recipe_as_the_plain_one_does(engine):
    values = {"batch_size": 8, "learn_step": 8, "policy_freq": 1, "random_steps": 80}
    settings = {"training.evo_steps": 16}
    plain, fast = (
        quick("SAC", Noise, 32, settings, hyperparameters=values, engine=e).journal[-1]
        for e in ("plain", engine)
    )
    losses = [row["members"][0]["metrics"]["critic_loss"] for row in (plain, fast)]
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


# Critics over atoms. With these rewards the atoms lie at -5, 50 and 105.

STATISTICS = SimpleNamespace(
    gamma=torch.tensor(0.99),
    termination_rate=torch.tensor(0.0),
    mean_rewards=torch.tensor([0, 0.5]),
    extreme_rewards=torch.tensor([0, 1.0]),
)


@pytest.mark.parametrize(
    ("reward", "discount", "bonus", "expected"),
    [
        (0, 1, 0, [0, 1, 0]),
        (6, 0, 0, [0.8, 0.2, 0]),  # 6 is a fifth of the way from -5 to 50
        (36, 0.5, 0, [0, 0.8, 0.2]),  # 36 + 25 = 61
        (0, 1, 75, [0, 0.5, 0.5]),  # a quarter of the range
        (999, 1, 0, [0, 0, 1]),
    ],
)
def test_a_distributions_bellman_step_by_hand(reward, discount, bonus, expected):
    batch = ReplayBatch(reward=torch.tensor([reward]), discount=torch.tensor([discount]))
    wanted = critics.bellman(torch.tensor([[0, 1.0, 0]]), batch, STATISTICS, bonus)
    assert wanted[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [([3.0], [1.0], [1.5]), ([0, 0, 99.0], [0, 0, -99.0], [0.375, 0.375, 0.25])],
)
def test_pessimism_weighs_the_lower_critic(first, second, expected):
    for one, other in ((first, second), (second, first)):
        networks = SimpleNamespace(
            critic_1_target=lambda *_, x=one: torch.tensor([x]),
            critic_2_target=lambda *_, x=other: torch.tensor([x]),
        )
        belief = critics.twin_belief(networks, None, None, torch.tensor(0.75))
        assert belief[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_critics_over_atoms_find_the_best_action_at_any_scale_of_rewards(scale):
    space, rng = spaces.Box(-1, 1, (1,)), np.random.default_rng(0)
    agent = TD3(space, space, num_atoms=51, policy_freq=1, rescale=False, seed=0)
    for _ in range(250):
        action, obs = rng.uniform(-1, 1, (64, 1)), np.zeros((64, 1))
        reward = -scale * np.abs(action[:, 0] - 0.5)
        agent.learn(
            {"obs": obs, "action": action, "reward": reward, "next_obs": obs, "done": [True] * 64}
        )
    assert agent.act([0.0])[0] == pytest.approx(0.5, abs=0.1)


def test_a_smooth_actors_loss_by_hand():
    wanted = torch.tensor([[0.5], [1.5]], requires_grad=True)
    networks = SimpleNamespace(
        actor=lambda _: wanted, critic_1=lambda _, a: 3 * a, critic_2=lambda _, a: 2 * a
    )
    batch = ReplayBatch(obs=None, noise=torch.ones(2, 1))
    loss = td3.smooth_actor_loss(networks, batch, SimpleNamespace(policy_noise=0.25))
    assert loss.tolist() == pytest.approx([0.025 - 1.5, 0.25 + 0.225 - 2])
    loss.sum().backward()
    assert wanted.grad[:, 0].tolist() == pytest.approx([0.1 - 2, 1 + 0.3 - 2])


@pytest.mark.parametrize("algorithm", with_slow(["DQN", "PPO", "SAC", "TD3"], "SAC", "TD3"))
def test_a_recipe_learns_from_a_grid(algorithm):
    check_learns(algorithm, observation_space=spaces.Box(0, 255, (6, 5, 3), np.uint8))
