"""Algorithms and a module of one's own, written as AgileRL 2.7's manual asks."""

import numpy as np
import torch

from agilerl.algorithms.core import OptimizerWrapper, RLAlgorithm
from agilerl.algorithms.core.registry import HyperparameterConfig, NetworkGroup, RLParameter
from agilerl.algorithms.dqn import DQN
from agilerl.components import ReplayBuffer
from agilerl.components.data import Transition
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.modules.base import EvolvableModule, MutationType, mutation
from agilerl.networks import (
    ContinuousQNetwork,
    DeterministicActor,
    QNetwork,
    StochasticActor,
    ValueNetwork,
)
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_on_policy import train_on_policy
from agilerl.utils.algo_utils import get_input_size_from_space, get_output_size_from_space
from agilerl.utils.evolvable_networks import create_mlp
from agilerl.utils.utils import make_vect_envs

BUDGET = {"max_steps": 64, "evo_steps": 32, "eval_steps": 4, "verbose": False}


def mean_return(agent, env, max_steps, choose):
    obs, total = env.reset()[0], 0.0
    for _ in range(max_steps):
        obs, reward, *_ = env.step(choose(obs))
        total += float(reward.mean())
    agent.fitness.append(total)
    return total


class QLearner(RLAlgorithm):
    def __init__(
        self,
        observation_space,
        action_space,
        index=0,
        hp_config=None,
        lr=1e-2,
        batch_size=8,
        wrap=True,
    ):
        super().__init__(observation_space, action_space, index, hp_config, name="Q-learner")
        self.lr, self.batch_size, self.learn_step, self.losses = lr, batch_size, 8, []
        self.actor = QNetwork(observation_space, action_space, head_config={"hidden_size": [32]})
        self.actor_target = self.actor.clone()
        self.optimizer = OptimizerWrapper(torch.optim.Adam, networks=self.actor, lr=self.lr)
        group = NetworkGroup(
            eval_network=self.actor, shared_networks=self.actor_target, policy=True
        )
        self.register_network_group(group)

    @torch.no_grad()
    def get_action(self, obs, epsilon=0.0):
        q = self.actor(self.preprocess_observation(obs))
        return (torch.rand_like(q) if torch.rand(()) < epsilon else q).argmax(1).numpy()

    def learn(self, experiences):
        obs, next_obs = (self.preprocess_observation(experiences[k]) for k in ("obs", "next_obs"))
        after = self.actor_target(next_obs).detach().amax(1, keepdim=True)
        wanted = experiences["reward"] + 0.9 * (1 - experiences["done"]) * after
        loss = (self.actor(obs).gather(1, experiences["action"].long()) - wanted).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.actor_target.load_state_dict(self.actor.state_dict())
        self.losses.append(loss.item())
        return loss.item()

    def test(self, env, swap_channels=False, max_steps=4, loop=1):
        return mean_return(self, env, max_steps, self.get_action)


class MyopicActorCritic(RLAlgorithm):
    """Deterministic policy gradients on the immediate reward."""

    def __init__(self, observation_space, action_space, index=0, hp_config=None, wrap=True):
        super().__init__(observation_space, action_space, index, hp_config)
        self.lr_actor, self.lr_critic, self.batch_size, self.learn_step = 1e-3, 2e-3, 8, 8
        self.actor = DeterministicActor(observation_space, action_space)
        self.critic = ContinuousQNetwork(observation_space, action_space)
        self.action_low, self.action_high = self.actor.action_low, self.actor.action_high
        self.actor_optimizer = OptimizerWrapper(torch.optim.Adam, self.actor, self.lr_actor)
        self.critic_optimizer = OptimizerWrapper(torch.optim.Adam, self.critic, self.lr_critic)
        self.register_network_group(NetworkGroup(eval_network=self.actor, policy=True))
        self.register_network_group(NetworkGroup(eval_network=self.critic))

    @torch.no_grad()
    def get_action(self, obs):
        return self.actor(self.preprocess_observation(obs)).numpy()

    def learn(self, experiences):
        obs = self.preprocess_observation(experiences["obs"])
        error = self.critic(obs, experiences["action"]) - experiences["reward"]
        for optimizer, loss in (
            (self.critic_optimizer, lambda: error.square().mean()),
            (self.actor_optimizer, lambda: -self.critic(obs, 2 * self.actor(obs)).mean()),
        ):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return error.square().mean().item()

    def test(self, env, swap_channels=False, max_steps=4, loop=1):
        return mean_return(self, env, max_steps, lambda obs: 2 * self.get_action(obs))


class PolicyGradient(RLAlgorithm):
    """REINFORCE on the immediate reward, with a baseline."""

    def __init__(
        self, observation_space, action_space, index=0, hp_config=None, lr=1e-3, wrap=True
    ):
        super().__init__(observation_space, action_space, index, hp_config)
        self.lr, self.learn_step, self.batch_size = lr, 16, 16
        self.actor = StochasticActor(observation_space, action_space)
        self.critic = ValueNetwork(observation_space)
        self.optimizer = OptimizerWrapper(torch.optim.Adam, [self.actor, self.critic], self.lr)
        self.register_network_group(NetworkGroup(eval_network=self.actor, policy=True))
        self.register_network_group(NetworkGroup(eval_network=self.critic))

    @torch.no_grad()
    def get_action(self, obs, action_mask=None):
        obs = self.preprocess_observation(obs)
        return tuple(x.numpy() for x in (*self.actor(obs, action_mask), self.critic(obs)[:, 0]))

    def learn(self, experiences):
        obs, actions, _, rewards = (torch.tensor(np.concatenate(x)) for x in experiences[:4])
        self.actor(obs)
        advantage = rewards.float() - self.critic(obs)[:, 0]
        loss = (advantage**2 - advantage.detach() * self.actor.action_log_prob(actions)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def test(self, env, swap_channels=False, max_steps=4, loop=1):
        return mean_return(self, env, max_steps, lambda obs: self.get_action(obs)[0])


class Widening(EvolvableModule):
    def __init__(self, num_inputs, num_outputs, width=8, device="cpu"):
        super().__init__(device)
        self.num_inputs, self.num_outputs, self.width = num_inputs, num_outputs, width
        self.model = self.build()

    def build(self):
        return create_mlp(self.num_inputs, self.num_outputs, [self.width], True, device=self.device)

    def forward(self, x):
        return self.model(x)

    @mutation(MutationType.NODE)
    def add_node(self):
        self.width += int(self.rng.integers(1, 9))
        return {}

    def recreate_network(self):
        self.model = EvolvableModule.preserve_parameters(self.model, self.build())


def task(name="CartPole-v1"):
    env = make_vect_envs(name, num_envs=2, should_async_vector=False)
    return env, (env.single_observation_space, env.single_action_space)


def filled_memory(env, agent):
    memory, obs = ReplayBuffer(100), env.reset(seed=0)[0]
    for _ in range(6):
        action = agent.get_action(obs, epsilon=0.5)
        next_obs, reward, done, _, _ = env.step(action)
        step = Transition(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        step = step.to_tensordict()
        step.batch_size = [2]
        memory.add(step)
        obs = next_obs
    return memory


def shapes(network):
    return [parameter.shape for parameter in network.parameters()]


def run_algorithm_by_hand():
    env, spaces = task()
    ranges = HyperparameterConfig(lr=RLParameter(min=1e-4, max=1e-1))
    pop, mutations = QLearner.population(2, *spaces, hp_config=ranges), Mutations(0, 1, 0, 0, 0, 0)
    batch = filled_memory(env, pop[0]).sample(8)
    for agent in pop:
        agent.learn(batch), agent.test(env)
    elite, (agent, _) = TournamentSelection(2, True, 2, 1).select(pop)

    for _ in range(4):
        agent = mutations.architecture_mutate(agent)
    agent = mutations.rl_hyperparam_mutation(agent)
    assert shapes(agent.actor) == shapes(agent.actor_target) != shapes(elite.actor)
    assert agent.optimizer.param_groups[0]["lr"] == agent.lr != elite.lr
    assert set(agent.optimizer.param_groups[0]["params"]) == set(agent.actor.parameters())

    agent.learn(batch)
    agent.save_checkpoint("agent.pt")
    loaded = QLearner.load("agent.pt")
    assert (loaded.lr, loaded.losses, len(elite.losses)) == (agent.lr, agent.losses, 1)
    assert [loaded.learn(batch) for _ in range(2)] == [agent.learn(batch) for _ in range(2)]


def trained(train, algorithm, name, *memory):
    env, spaces = task(name)
    evolution = {
        "tournament": TournamentSelection(2, True, 2, 1),
        "mutation": Mutations(0.2, 0.6, 0.3, 0.2, 0, 0, rand_seed=1),
    }
    pop = algorithm.population(2, *spaces)
    pop, fitnesses = train(env, name, "own", pop, *memory, **BUDGET, **evolution)
    assert [agent.steps[-1] for agent in pop] == [64, 64] and np.shape(fitnesses) == (2, 2)
    assert all(len(agent.fitness) == 2 for agent in pop)


def run_q_learning_with_train():
    trained(train_off_policy, QLearner, "CartPole-v1", ReplayBuffer(200))


def run_actor_critic_with_train():
    trained(train_off_policy, MyopicActorCritic, "Pendulum-v1", ReplayBuffer(200))


def run_policy_gradient_with_train():
    trained(train_on_policy, PolicyGradient, "CartPole-v1")


def run_module_in_a_built_in_algorithm():
    env, spaces = task()
    sizes = get_input_size_from_space(spaces[0])[0], int(get_output_size_from_space(spaces[1]))
    agent = DQN(*spaces, actor_network=Widening(*sizes))
    agent = Mutations(0, 1, 0, 0, 0, 0).mutation([agent])[0].clone()
    assert agent.actor.width == agent.actor_target.width > 8
    assert np.isfinite(agent.learn(filled_memory(env, agent).sample(8)))
