"""AgileRL's names, members and keywords: each means what it says, or is refused with advice."""

import pkgutil
import runpy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import agilerl
from agilerl.algorithms import DDPG, DQN, PPO, TD3, RainbowDQN
from agilerl.algorithms.core import EvolvableAlgorithm, OptimizerWrapper, RLAlgorithm
from agilerl.algorithms.core.registry import HyperparameterConfig, NetworkGroup, RLParameter
from agilerl.compat import refusals
from agilerl.components import PrioritizedReplayBuffer, ReplayBuffer
from agilerl.errors import UsageError
from agilerl.hpo import Mutations
from agilerl.modules import EvolvableMLP, EvolvableModule, EvolvableMultiInput, ModuleDict
from agilerl.networks import (
    ContinuousQNetwork,
    DeterministicActor,
    EvolvableNetwork,
    QNetwork,
    RainbowQNetwork,
    StochasticActor,
)
from agilerl.plugins.translation import Provided, UnsupportedError
from agilerl.rollouts import collect_rollouts
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_offline import train_offline
from agilerl.typing import BPTTSequenceType
from agilerl.utils import algo_utils, utils
from support import ROOT

OBS, TWO, TORQUE = spaces.Box(-1, 1, (3,)), spaces.Discrete(2), spaces.Box(0, 4, (1,))
CUSTOM = runpy.run_path(str(ROOT / "tests/programs/custom.py"))
QLearner = CUSTOM["QLearner"]

# Refusals


def test_every_refused_name_raises_its_advice_on_import():
    for modules, entries in refusals.NAMES.items():
        for module, (names, advice) in ((m, e) for m in modules.split() for e in entries.items()):
            for name in names.replace("*", "Anything").split():
                with pytest.raises(ImportError) as caught:
                    exec(f"from agilerl.{module} import {name}")
                assert str(caught.value) == f"agilerl.{module}.{name} is not supported. {advice}"


def test_every_lent_member_exists():
    for entries in refusals.MEMBERS.values():
        for names, entry in entries.items():
            for name in names.split() if isinstance(entry, Provided) else ():
                assert hasattr(pkgutil.resolve_name(f"{entry.module}:{name}"), "__get__")


def test_a_refused_member_gives_advice_and_an_unknown_one_does_not():
    for owner, name, advice in (
        (DQN(OBS, TWO), "soft_update", "declared in `phases`"),
        (EvolvableMLP(1, 1, [2]), "reset_noise", "second argument"),
        (RLParameter(1, 2), "mutate", "perturb"),
    ):
        assert not hasattr(owner, name)
        with pytest.raises(UnsupportedError, match=advice):
            getattr(owner, name)
        with pytest.raises(AttributeError, match="has no attribute 'nonsense'"):
            _ = owner.nonsense


@pytest.mark.parametrize(
    ("make", "keyword", "taken", "refused"),
    [
        (lambda **k: ReplayBuffer(1, **k), "dtype", torch.float32, torch.float16),
        (lambda **k: EvolvableMLP(1, 1, [2], **k), "new_gelu", False, True),
        (lambda **k: DQN(OBS, TWO, net_config={"head_config": k}), "new_gelu", False, True),
        (lambda **k: PPO(OBS, TWO, **k), "rollout_buffer_config", {}, {"capacity": 4}),
        (
            lambda **k: PPO(OBS, TWO, max_seq_len=4, **k),
            "bptt_sequence_type",
            BPTTSequenceType.CHUNKED,
            BPTTSequenceType.MAXIMUM,
        ),
    ],
)
def test_a_keyword_is_taken_only_where_it_holds(make, keyword, taken, refused):
    make(**{keyword: taken})
    with pytest.raises(UnsupportedError, match=f"{keyword}=.* is not supported. [A-Z]"):
        make(**{keyword: refused})


def test_init_hp_reaches_the_keywords_that_are_no_hyperparameters():
    (agent,) = utils.create_population("DQN", None, {"CUDAGRAPHS": True}, OBS, TWO)
    assert agent.always_compiles
    hp = {"MAX_SEQ_LEN": 4, "BPTT_SEQUENCE_TYPE": BPTTSequenceType.MAXIMUM}
    with pytest.raises(UnsupportedError, match="never overlap"):
        utils.create_population("PPO", None, hp, OBS, TWO)


def test_renamed_and_converted_keywords_take_effect():
    ours, theirs = EvolvableMLP(1, 1, [2], seed=3), EvolvableMLP(1, 1, [2], random_seed=3, name="v")
    assert ours.output.weight.equal(theirs.output.weight) and theirs.name == "v"
    with pytest.raises(UsageError, match="random_seed sets seed to 3, but 4 is given too"):
        EvolvableMLP(1, 1, [2], random_seed=3, seed=4)
    nested = spaces.Dict(x=OBS)
    assert len(EvolvableMultiInput(nested, 1, vector_space_mlp=True).parts) == 1
    assert not EvolvableMultiInput(nested, 1, vector_space_mlp=False, mlp_config={}).parts


# Built-in agents


def test_a_heads_output_activation_does_not_bound_the_critic():
    agent = DDPG(OBS, TORQUE, net_config={"head_config": {"output_activation": "Tanh"}})
    activations = [network.head.output_activation for network in (agent.actor, agent.critic)]
    assert activations == ["Tanh", "Identity"]


def test_a_scripts_rescaling_leaves_actions_as_they_are_or_is_refused():
    agent, action = DDPG(OBS, TORQUE), torch.tensor([[3.0]])
    bounds = agent.action_low, agent.action_high
    assert DeterministicActor.rescale_action(action, *bounds, agent.actor.output_activation) == 3
    assert DeterministicActor.rescale_action(torch.tensor([[0.5]]), *bounds, "Tanh") == 3
    squashing = DDPG(OBS, TORQUE, actor_network=EvolvableMLP(3, 1, [2], output_activation="Tanh"))
    with pytest.raises(UnsupportedError, match="Do not rescale"):
        _ = squashing.action_low


def test_collect_rollouts_goes_on_from_its_own_last_results_and_from_no_others():
    env = utils.make_vect_envs("MountainCar-v0", 2, max_episode_steps=5)
    agent = PPO(env.single_observation_space, env.single_action_space)
    scores, obs, done, totals, info = collect_rollouts(agent, env, 3, last_obs=None)
    assert (scores, done.tolist(), totals.tolist(), info) == ([], [0, 0], [-3, -3], {})
    scores, obs, done, totals, _ = collect_rollouts(agent, env, 2, last_obs=obs, last_done=done)
    assert (scores, done.tolist(), totals.tolist()) == ([-5, -5], [1, 1], [0, 0])
    assert agent.scores == [-5, -5]
    collect_rollouts(agent, env, 1, last_obs=obs)
    assert collect_rollouts(agent, env, 1, last_obs=env.reset()[0])[3].tolist() == [-1, -1]
    assert collect_rollouts(agent, env, 4) == [-5, -5] == agent.scores


def test_keywords_that_contradict_a_call_are_refused():
    env = utils.make_vect_envs("CartPole-v1", 2)
    agent = PPO(env.single_observation_space, env.single_action_space, use_rollout_buffer=False)
    with pytest.raises(UsageError, match="use_rollout_buffer=False"):
        collect_rollouts(agent, env)
    with pytest.raises(UsageError, match="needs a single environment"):
        agent.test(env, vectorized=False)


# Networks


def test_a_rainbow_networks_values_are_the_means_of_its_distributions():
    network = RainbowQNetwork(OBS, TWO, torch.tensor([0.0, 10.0])).eval()
    with (
        torch.no_grad()
    ):  # no value stream; the first action's logits are 0 and ln 9, the other's 0
        network.head_net.output.weight.zero_()
        network.head_net.output.bias.copy_(torch.tensor([0, 0, 0, np.log(9), 0, 0]))
    assert network(np.zeros(3)).tolist() == [pytest.approx([7.5, 2.5])]
    assert network(np.zeros(3), q=False)[0, 0].tolist() == pytest.approx([0.25, 0.75])


def test_an_agent_takes_a_networks_weights_and_settings_and_is_stored_as_data():
    network = RainbowQNetwork(OBS, TWO, torch.linspace(-2, 2, 5))
    RainbowDQN(OBS, TWO, actor_network=network).save_checkpoint("agent.pt")
    agent = agilerl.load("agent.pt")
    assert (agent.num_atoms, agent.v_min, agent.v_max) == (5, -2, 2)
    assert agent.actor.head.output.weight.equal(network.head_net.output.weight)
    with pytest.raises(UsageError, match=r"sets v_max to 2\.0, but 9 is given too"):
        RainbowDQN(OBS, TWO, actor_network=network, v_max=9)


def test_twin_critics_stay_apart():
    critics = [ContinuousQNetwork(OBS, TORQUE) for _ in range(2)]
    agent, inputs = TD3(OBS, TORQUE, critic_networks=critics), (torch.ones(1, 3), torch.ones(1, 1))
    assert [agent.critic_1(*inputs), agent.critic_2(*inputs)] == [net(*inputs) for net in critics]


def test_a_stochastic_actor_obeys_a_mask_and_scores_its_own_actions():
    actor = StochasticActor(OBS, spaces.Discrete(3))
    nn.init.zeros_(actor.head_net.output.weight)
    action, log_prob, entropy = actor(np.zeros((50, 3)), np.array([1, 0, 1]))
    assert set(action.tolist()) == {0, 2} and torch.allclose(log_prob.exp(), torch.tensor(0.5))
    assert actor.action_log_prob(action).equal(log_prob) and actor.action_entropy().equal(entropy)
    assert actor.clone().head_net.output.bias is not actor.head_net.output.bias


def test_a_network_of_ones_own_evolves_and_is_loaded_again():
    class Doubling(EvolvableNetwork):
        def __init__(self, space):
            super().__init__(space, latent_dim=8)
            self.head_net = self.create_mlp(self.latent_dim, 2, "q", {"hidden_size": [16]})

        def forward(self, obs):
            return 2 * self.forward_head(self.extract_features(obs))

    agent = DQN(OBS, TWO, actor_network=Doubling(OBS))
    assert (
        agent.actor.head_net.add_node(numb_new_nodes=4) and not agent.actor.body.add_latent_node()
    )
    agent.save_checkpoint("agent.pt")
    loaded, x = DQN.load("agent.pt", actor_network=Doubling(OBS)), torch.ones(1, 3)
    assert loaded.actor_target.head_net.hidden_size == [20]
    assert loaded.actor(x).equal(agent.actor(x))


def test_a_module_that_is_rebuilt_keeps_the_corner_of_its_weights():
    module = CUSTOM["Widening"](3, 2)
    before = module.model[0].weight.clone()
    twin = module.clone()
    twin.add_node(**module.add_node())
    assert module.model[0].weight[:8].equal(before) and module.mutation_methods == ["add_node"]
    assert module.model[0].weight.equal(twin.model[0].weight)
    assert module.init_dict == {
        "num_inputs": 3,
        "num_outputs": 2,
        "width": twin.width,
        "device": "cpu",
    }
    assert isinstance(ModuleDict({"a": module}), EvolvableModule)


# Algorithms of one's own


def test_a_clone_shares_nothing_and_keeps_the_optimisers_state():
    parent = QLearner(OBS, TWO)
    batch = dict.fromkeys(("obs", "next_obs"), torch.ones(1, 3))
    batch |= dict.fromkeys(("action", "reward", "done"), torch.ones(1, 1))
    parent.learn(batch)
    child, before = parent.clone(1), parent.actor(batch["obs"])
    losses = [child.learn(batch) for _ in range(2)]
    assert parent.actor(batch["obs"]).equal(before) and len(parent.losses) == 1
    assert losses == [parent.learn(batch) for _ in range(2)] and child.updates == 3
    assert parent.act(np.ones(3)) in TWO and isinstance(DQN(OBS, TWO), RLAlgorithm)


def test_a_whole_number_stays_whole_and_a_missing_attribute_is_named():
    ranges = HyperparameterConfig(batch_size=RLParameter(4, 16))
    mutations = Mutations(0, 0, 0, 0, 0, 1)
    assert mutations.mutation([QLearner(OBS, TWO, hp_config=ranges)])[0].batch_size in (6, 10)
    with pytest.raises(UsageError, match="tau, which is no attribute"):
        mutations.mutation([QLearner(OBS, TWO, hp_config={"tau": RLParameter(0.1, 1)})])


def test_equal_learning_rates_each_reach_their_own_optimiser():
    class Twin(QLearner):
        def __init__(self):
            super().__init__(OBS, TWO)
            self.lr_actor = self.lr_critic = 0.5
            self.critic = QNetwork(OBS, TWO)
            self.optimizer = OptimizerWrapper(torch.optim.SGD, self.actor, self.lr_actor)
            self.critic_optimizer = OptimizerWrapper(torch.optim.SGD, self.critic, self.lr_critic)
            self.register_network_group(NetworkGroup(self.critic))

    agent = Twin()
    agent.lr_critic = 0.25
    rates = [own.param_groups[0]["lr"] for own in (agent.optimizer, agent.critic_optimizer)]
    assert rates == [0.5, 0.25] and agent.get_lr_names() == ["lr_actor", "lr_critic"]


def test_a_saved_algorithm_of_ones_own_is_read_by_its_class_alone():
    QLearner(OBS, TWO, lr=0.5).save_checkpoint("agent.pt")
    assert QLearner.load("agent.pt").optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(UsageError, match="is a QLearner, not a DQN"):
        DQN.load("agent.pt")


def test_the_loops_store_real_transitions_for_it_and_refuse_what_they_cannot_do():
    env = utils.make_vect_envs("MountainCar-v0", 2, max_episode_steps=3)
    pop, memory = (
        [QLearner(env.single_observation_space, env.single_action_space)],
        ReplayBuffer(99),
    )
    budget = {"max_steps": 24, "evo_steps": 24, "eval_steps": 2, "verbose": False}
    (agent,), fitnesses = train_off_policy(env, "car", "own", pop, memory, **budget)
    # Updates begin with the 8th transition: there are 18 from then on, and one update for every 8.
    assert (agent.scores, agent.updates, fitnesses) == ([-3] * 8, 2, [[-2]])
    rows = memory.sample(200)
    assert not rows["done"].any() and rows["next_obs"][:, 1].all()  # a reset has no velocity

    budget |= {"max_steps": 27}
    assert train_offline(env, "car", None, "own", [agent], memory, **budget)[0][0].updates == 5
    budget |= {"max_steps": 99}
    with pytest.raises(UsageError, match="update priorities in your own loop"):
        train_off_policy(env, "car", "own", pop, PrioritizedReplayBuffer(9), **budget)
    with pytest.raises(UsageError, match="cannot run on engine='compiled'"):
        train_off_policy(env, "car", "own", pop, memory, engine="compiled", **budget)


# Functions


def test_the_sizes_of_spaces():
    nested = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Tuple([OBS, TWO]))
    assert algo_utils.get_input_size_from_space(nested) == {"a": (5,), "b": ((3,), (2,))}
    assert algo_utils.get_output_size_from_space([TWO, OBS]) == (2, 3)
    assert algo_utils.get_obs_shape(nested) == {"a": (2,), "b": ((3,), (1,))}
    assert algo_utils.get_num_actions(nested["a"]) == 2
    assert [algo_utils.get_vect_dim(np.zeros(s), OBS) for s in ((3,), (4, 3))] == [1, 4]
    assert algo_utils.preprocess_observation(TWO, 1).tolist() == [[0, 1]]


def test_scores_from_a_table_of_rewards():
    table = [[1, 2, 4, 8], [1, 1, 1, 1]], [[1, 0, 1, 0], [0, 0, 0, 0]]
    assert utils.calculate_vectorized_scores(*table) == [1, 4]
    assert utils.calculate_vectorized_scores(*table, only_first_episode=False) == [1, 6, 4]
    assert utils.calculate_vectorized_scores(*table, True, False) == [1, 6, 8, 4]
    assert utils.aggregate_metrics_across_gpus(None, torch.tensor([1.0, 2.0])) == 1.5


def test_the_base_of_all_algorithms_serves_isinstance_and_names_the_one_to_subclass():
    assert isinstance(RainbowDQN(OBS, TWO), EvolvableAlgorithm)
    with pytest.raises(UsageError, match="Subclass RLAlgorithm"):
        type("Own", (EvolvableAlgorithm,), {})
