import importlib.util
import inspect
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch import nn

from agilerl.algorithms.dqn import DQN
from agilerl.components import Transition
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.plugin_api import ClassicCall, OffPolicyPopulation, as_vec_env
from agilerl.training.train_off_policy import train_off_policy
from agilerl.utils.utils import (
    create_population,
    make_vect_envs,
    observation_space_channels_to_first,
    print_hyperparams,
)
from support import BOX, FOUR, Counter, Match, assert_same


def population(env, size=3, **values):
    spaces = env.single_observation_space, env.single_action_space
    return DQN.population(size, *spaces, **{"seed": 0, "batch_size": 8, **values})


def train(env, members, memory=None, **options):
    options = {"max_steps": 100, "evo_steps": 50, "eval_steps": 60, "verbose": False, **options}
    memory = ReplayBuffer(1000) if memory is None else memory
    return train_off_policy(env, "Task", "DQN", members, memory, **options)


def evolving(size=3):
    return {
        "tournament": TournamentSelection(2, True, size),
        "mutation": Mutations(0.2, 0.2, 0.2, 0.2, 0.2, 0.2),
    }


def test_a_training_function_keeps_no_history_in_memory(monkeypatch):
    monkeypatch.setattr("agilerl.runs.history.generation_record", pytest.fail)
    env = make_vect_envs(make_env=Counter)
    assert len(train(env, population(env, learn_step=50))[1]) == 2


def test_create_population_reads_capitals_and_warns_only_of_near_misses():
    settings = {"BATCH_SIZE": 8, "DOUBLE": False, "ENV_NAME": "x", "MAX_STEPS": 5, "POP_SIZE": 2}
    settings |= {"EVO_STEPS": 1, "LEARNING_DELAY": 0, "NUM_ENVS": 2, "TARGET_SCORE": 1}
    with pytest.warns(UserWarning) as caught:
        members = create_population(
            "dqn", None, settings | {"GAMA": 0.5, "LEARNING_RATE": 1}, BOX, FOUR, population_size=2
        )
    assert [str(warning.message).split()[-1] for warning in caught] == ["'GAMMA'?", "'LR'?"]
    assert [(m.index, m.batch_size, m.double, m.gamma) for m in members] == [
        (i, 8, False, 0.99) for i in range(2)
    ]
    assert not members[0].actor.head.output.weight.equal(members[1].actor.head.output.weight)


@pytest.mark.parametrize("engine", ["plain", "compiled"])
@pytest.mark.parametrize("num_envs", [1, 2, 7])
def test_each_member_gets_its_exact_transitions_and_updates(num_envs, engine):
    env, memory = make_vect_envs("CartPole-v1", num_envs), ReplayBuffer(1000)
    members = population(env)
    for member, learn_step in zip(members, (0.5, 3, 40), strict=True):
        member.learn_step = learn_step
    members, fitnesses = train(env, members, memory, max_steps=120, engine=engine)
    assert [member.steps for member in members] == [[0, 50, 100, 120]] * 3
    assert [member.updates for member in members] == [240, 40, 3]
    assert memory.counter == 360
    assert fitnesses == np.transpose([member.fitness for member in members]).tolist()


@pytest.mark.parametrize(("learn_step", "updates"), [(4, 2), (0.5, 16)])
def test_learn_step_can_count_a_loop(learn_step, updates):
    assert len(range(8 // DQN(BOX, FOUR, learn_step=learn_step).learn_step)) == updates


def test_an_override_that_the_loop_would_pass_over_gets_a_warning():
    class Mine(DQN):
        def learn(self, experiences):
            return 0.0

    env = make_vect_envs(make_env=Match)
    with pytest.warns(UserWarning, match=r"Mine\.learn.*phases"):
        train(env, Mine.population(1, BOX, FOUR), max_steps=2)


def test_an_agents_own_epsilon_is_not_replaced_in_silence():
    env = make_vect_envs(make_env=Match)
    with pytest.warns(UserWarning, match="own eps_end"):
        train(env, population(env, eps_end=0.3), max_steps=2)


def test_learning_delay_counts_transitions_in_the_buffer():
    env = make_vect_envs("CartPole-v1", 3)
    members, _ = train(env, population(env, learn_step=5), learning_delay=90)
    assert [member.updates for member in members] == [14] * 3


def test_epsilon_decays_once_per_num_envs_of_a_members_own_transitions():
    ages = []

    class Watched(DQN):
        def explore(self, output, mask, hp, memory, rng):
            ages.append((hp.age[0], hp.eps_start[0], hp.eps_decay[0]))
            return super().explore(output, mask, hp, memory, rng)

    env = make_vect_envs(num_envs=4, make_env=Counter, length=99)
    members = Watched.population(2, Counter.observation_space, Counter.action_space)
    train(env, members, max_steps=8, evo_steps=4, eps_start=0.7, eps_decay=0.5)
    assert ages == [(age, 0.7, 0.5) for age in (0, 0.5, 1, 1.5)]


def test_it_trains_on_the_given_object_with_its_wrappers():
    env = gymnasium.wrappers.vector.TransformReward(SyncVectorEnv([Counter] * 2), lambda r: 10 * r)
    memory = ReplayBuffer(1000)
    _, fitnesses = train(env, population(env, learn_step=25), memory)
    assert fitnesses == [[20] * 3] * 2
    assert memory.sample(50)["reward"].unique().tolist() == [10]


def test_it_learns_and_stops_at_a_confirmed_target():
    env = make_vect_envs(num_envs=4, make_env=Match)
    members, fitnesses = train(env, population(env), max_steps=2000, target=0.99, **evolving())
    assert len(fitnesses) < 10
    assert [member.fitness[-1] for member in members] == fitnesses[-1]
    assert max(member.test(env, loop=10) for member in members) == 1


def test_a_seed_fixes_the_whole_search():
    results = []
    for _ in range(2):
        env = make_vect_envs("CartPole-v1", 2)
        members, _ = train(env, population(env, learn_step=5), max_steps=200, **evolving())
        results.append([member.state_dict() for member in members])
    assert_same(*results)


def test_checkpoints_and_the_elite():
    env = make_vect_envs("CartPole-v1", 2)
    options = {"checkpoint": 100, "checkpoint_path": "saved/pop.pt", "save_elite": True}
    members, fitnesses = train(env, population(env, 2, learn_step=5), max_steps=200, **options)
    names = sorted(path.name for path in Path("saved").iterdir())
    assert names == ["pop_0_100.pt", "pop_0_200.pt", "pop_1_100.pt", "pop_1_200.pt"]
    assert_same(DQN.load("saved/pop_1_200.pt").state_dict(), members[1].state_dict())
    assert DQN.load("Task-DQN-elite.pt").fitness[-1] == max(fitnesses[-1])
    members, _ = train(env, members, max_steps=300, overwrite_checkpoints=True, **options)
    assert DQN.load("saved/pop_0.pt").steps[-1] == 300


def test_images_with_a_network_of_ones_own_and_swapped_channels():
    image = spaces.Box(0, 255, (5, 4, 3), np.uint8)
    env, memory = make_vect_envs(num_envs=2, make_env=lambda: Match(image)), ReplayBuffer(500)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 4))
    first = observation_space_channels_to_first(image)
    members = DQN.population(1, first, FOUR, actor_network=network, lr=0.01, seed=0)
    with pytest.raises(ValueError, match="was built for"):
        train(env, members)
    (agent,), _ = train(env, members, memory, swap_channels=True, max_steps=200)
    assert agent.test(env, swap_channels=True, loop=5) == 1
    assert memory.sample(1)["obs"].numpy().dtype == np.uint8
    assert agent.preprocess_observation(np.full((3, 5, 4), 255)).max() == 1


def test_test_is_the_mean_over_loop_episodes_in_each_sub_environment():
    env = SyncVectorEnv([lambda: Counter(4)] * 3)
    (agent,) = population(env, 1)
    assert (agent.test(env, loop=2), agent.test(Counter(4), max_steps=3)) == (4, 3)
    assert agent.fitness == [4, 3]
    assert sum(sub.steps_taken for sub in env.envs) == 2 * 3 * 4


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"accelerator": object()}, "must be an accelerate.Accelerator"),
        ({"per": True}, "needs a PrioritizedReplayBuffer"),
        ({"n_step": True}, "needs an n_step_memory"),
        ({"n_step_memory": ReplayBuffer(1)}, "must be a MultiStepReplayBuffer"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(option, cause):
    env = make_vect_envs("CartPole-v1")
    with pytest.raises(ValueError, match=cause):
        train(env, population(env), **option)


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the wandb extra")
def test_weights_and_biases_offline():
    env = make_vect_envs("CartPole-v1", 2)
    options = {"project": "my-project", "dir": str(Path.cwd())}
    train(env, population(env, learn_step=25), wb=True, wandb_kwargs=options, INIT_HP={"MY_KEY": 1})
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    for text in (b"my-project", b"MY_KEY", b"fitness/best", b"best/lr"):
        assert text in log.read_bytes()


def test_print_hyperparams(capsys):
    print_hyperparams(DQN.population(2, BOX, FOUR, lr=0.125))
    assert capsys.readouterr().out.count("lr=0.125") == 2


def test_a_plugins_own_train_function_shares_the_checks_and_the_loop():
    def train_mine(env, pop, **options):
        arguments = dict.fromkeys(inspect.signature(ClassicCall).parameters)
        arguments |= {"env": env, "env_name": "Task", "algo": "DQN", "pop": pop, "engine": "plain"}
        call = ClassicCall.of(arguments | {"eval_loop": 1} | options, DQN, "value-based")
        memory = ReplayBuffer(100)
        return call.run(lambda pop, **kw: OffPolicyPopulation(pop, as_vec_env(env), memory, **kw))

    members = DQN.population(2, Counter.observation_space, Counter.action_space, learn_step=4)
    with pytest.warns(UserWarning, match="Nothing is saved to a without") as caught:
        members, fitnesses = train_mine(
            Counter(), members, max_steps=8, evo_steps=4, elite_path="a"
        )
    assert [warning.filename for warning in caught] == [__file__]
    assert fitnesses == [[2, 2]] * 2 and members[0].steps == [0, 4, 8]
    with pytest.raises(ValueError, match="one or more value-based agents"):
        train_mine(Counter(), [])


def test_a_stored_step_is_a_copy_that_later_changes_leave_alone():
    obs, memory = torch.ones(1, 2, requires_grad=True), ReplayBuffer(1)
    step = Transition(obs, [0], 2 * obs, [1.0], [False])
    step.reward = np.array([3.0])
    memory.add(step)
    step.obs.zero_()
    sample = memory.sample(1)
    assert (sample["obs"].tolist(), sample["reward"].tolist()) == ([[1, 1]], [[3]])
    assert obs.tolist() == [[1, 1]]
