"""Built-in single-agent algorithms, as a script for AgileRL 2.7 uses them."""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from agilerl.algorithms import CQN, DQN, PPO, TD3, RainbowDQN
from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
from agilerl.components import MultiStepReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from agilerl.components.data import ReplayDataset, Transition
from agilerl.components.sampler import Sampler
from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection
from agilerl.networks import (
    ContinuousQNetwork,
    DeterministicActor,
    RainbowQNetwork,
    StochasticActor,
    ValueNetwork,
)
from agilerl.rollouts import collect_rollouts, collect_rollouts_recurrent
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_offline import train_offline
from agilerl.training.train_on_policy import train_on_policy
from agilerl.typing import BPTTSequenceType
from agilerl.utils.utils import create_population, make_vect_envs, tournament_selection_and_mutation
from agilerl.wrappers.agent import RSNorm

BUDGET = {"max_steps": 64, "evo_steps": 32, "eval_steps": 4, "verbose": False}
INIT_HP = {"BATCH_SIZE": 8, "LEARN_STEP": 8, "UPDATE_EPOCHS": 1}


def task(name="CartPole-v1"):
    env = make_vect_envs(name, num_envs=2, should_async_vector=False)
    return env, (env.single_observation_space, env.single_action_space)


def evolution():
    mutation = Mutations(0.1, 0.5, 0.3, 0.2, 0, 0.2, rand_seed=1)
    return {"tournament": TournamentSelection(2, True, 2, 1), "mutation": mutation}


def population(algo, spaces, net_config=None, init_hp=(), **options):
    ranges = HyperparameterConfig(batch_size=RLParameter(min=4, max=16, dtype=int))
    hp = INIT_HP | dict(init_hp)
    options |= {"hp_config": ranges, "population_size": 2, "num_envs": 2}
    return create_population(algo, net_config, hp, *spaces, **options)


def check_trained(pop, fitnesses):
    assert len(pop) == 2 and all(agent.steps[-1] >= 64 for agent in pop)
    assert np.shape(fitnesses) == (2, 2) and np.isfinite(fitnesses).all()


def weights(agent):
    return torch.cat([p.detach().flatten() for p in agent.actor.parameters()])


def transitions(env, choose):
    """`choose` gives the action for the environment, and the one to store."""
    obs, _ = env.reset(seed=0)
    for _ in range(12):
        action, stored = choose(obs)
        next_obs, reward, done, _, _ = env.step(action)
        step = Transition(obs=obs, action=stored, reward=reward, next_obs=next_obs, done=done)
        step = step.to_tensordict()
        step.batch_size = [2]
        yield step
        obs = next_obs


def run_off_policy_by_hand():
    env, spaces = task()
    pop, memory = population("DQN", spaces, init_hp={"CUDAGRAPHS": False}), ReplayBuffer(100)
    for step in transitions(env, lambda obs: [pop[0].get_action(obs, 0.5)] * 2):
        memory.add(step)
    for agent in pop:
        before = weights(agent)
        assert np.isfinite(agent.learn(Sampler(memory=memory).sample(agent.batch_size)))
        assert not weights(agent).equal(before)
        assert agent.test(env, max_steps=4) == 4
    pop = tournament_selection_and_mutation(
        pop, **evolution(), env_name="CartPole", elite_path="elite.pt", save_elite=True
    )
    assert DQN.load("elite.pt").fitness == [4] and len(pop) == 2


def run_off_policy_with_an_accelerator():
    (env, spaces), accelerator, memory = task(), Accelerator(cpu=True), ReplayBuffer(100)
    agent = DQN(*spaces, accelerator=accelerator)
    for step in transitions(env, lambda obs: [agent.get_action(obs, 0.5)] * 2):
        memory.add(step)
    dataset = ReplayDataset(memory, 4)
    loader = accelerator.prepare(DataLoader(dataset, batch_size=None))
    batch = Sampler(dataset=dataset, dataloader=loader).sample(8)
    assert batch["obs"].shape == (8, 4) and np.isfinite(agent.learn(batch))
    agent.unwrap_models()
    twin = agent.clone(1, wrap=False)
    twin.wrap_models()
    assert weights(twin).equal(weights(agent)) and np.isfinite(twin.learn(batch))


def run_continuous_by_hand():
    (env, spaces), memory = task("Pendulum-v1"), ReplayBuffer(100)
    critics = [ContinuousQNetwork(*spaces), ContinuousQNetwork(*spaces)]
    actor = DeterministicActor(*spaces)
    options = {"vect_noise_dim": 2, "share_encoders": False, "policy_freq": 1}
    agent = TD3(*spaces, actor_network=actor, critic_networks=critics, **options)

    def choose(obs):
        raw = agent.get_action(obs)
        bounds = agent.action_low, agent.action_high, agent.actor.output_activation
        action = DeterministicActor.rescale_action(torch.from_numpy(raw), *bounds).numpy()
        assert env.action_space.contains(action)
        return action, raw

    for step in transitions(env, choose):
        memory.add(step)
    assert np.isfinite(agent.learn(memory.sample(8))).all()


def run_off_policy_with_train():
    env, spaces = task("Pendulum-v1")
    head = {"hidden_size": [16], "output_activation": "Tanh", "init_layers": False}
    pop = population("DDPG", spaces, {"head_config": head}, agent_wrapper=RSNorm, wrapper_kwargs={})
    result = train_off_policy(env, "P", "DDPG", pop, ReplayBuffer(200), **BUDGET, **evolution())
    check_trained(*result)


def run_rainbow_by_hand():
    env, spaces = task()
    network = RainbowQNetwork(*spaces, support=torch.linspace(0, 10, 11), num_atoms=11)
    settings = {"num_atoms": 11, "v_min": 0, "v_max": 10, "n_step": 3, "batch_size": 8}
    agent = RainbowDQN(*spaces, actor_network=network, **settings)
    memory, windows = PrioritizedReplayBuffer(100, 0.6), MultiStepReplayBuffer(100, 3, 0.99)
    for step in transitions(env, lambda obs: [agent.get_action(obs)] * 2):
        if (single := windows.add(step)) is not None:
            memory.add(single)
    batch = Sampler(memory=memory).sample(8, agent.beta)
    longer = Sampler(memory=windows).sample(batch["idxs"].flatten())
    loss, rows, priorities = agent.learn(batch, n_experiences=longer, per=True)
    memory.update_priorities(rows, priorities)
    assert np.isfinite(loss) and (priorities > 0).all()


def run_rainbow_with_train():
    env, spaces = task()
    pop = population("Rainbow DQN", spaces, init_hp={"N_STEP": 3, "V_MIN": 0.0, "V_MAX": 50.0})
    memory = PrioritizedReplayBuffer(200, 0.6)
    options = {"per": True, "n_step": True, "n_step_memory": MultiStepReplayBuffer(200, 3, 0.99)}
    check_trained(
        *train_off_policy(env, "C", "Rainbow DQN", pop, memory, **options, **BUDGET, **evolution())
    )


def run_on_policy_by_hand():
    env, spaces = task("Pendulum-v1")
    networks = {
        "actor_network": StochasticActor(*spaces),
        "critic_network": ValueNetwork(spaces[0]),
    }
    options = {"learn_step": 8, "batch_size": 8, "num_envs": 2, "share_encoders": False}
    agent = PPO(*spaces, use_rollout_buffer=True, **networks, **options)
    before, names = weights(agent), ("last_obs", "last_done", "last_scores", "last_info")
    last, returns = [None] * 4, []
    for _ in range(2):
        scores, *last = collect_rollouts(agent, env, **dict(zip(names, last, strict=True)))
        returns.append(last[2].copy())
        assert np.isfinite(agent.learn())
    assert scores == [] and last[0].shape == (2, 3) and (returns[1] < returns[0]).all()
    assert not weights(agent).equal(before)
    assert agent.test(gymnasium.make("Pendulum-v1"), max_steps=4, loop=1, vectorized=False) < 0


def run_on_policy_with_train():
    env, spaces = task("Pendulum-v1")
    config = {"squash_output": False, "head_config": {"hidden_size": [16], "output_vanish": True}}
    pop = population("PPO", spaces, config, {"USE_ROLLOUT_BUFFER": True})
    files = {"checkpoint": 64, "checkpoint_path": "ppo.pt", "overwrite_checkpoints": True}
    check_trained(*train_on_policy(env, "P", "PPO", pop, **files, **BUDGET, **evolution()))
    assert Path("ppo_1.pt").is_file()


def recurrent_population(spaces):
    hp = {"USE_ROLLOUT_BUFFER": True, "RECURRENT": True, "MAX_SEQ_LEN": 4, "LEARN_STEP": 16}
    hp["BPTT_SEQUENCE_TYPE"] = BPTTSequenceType.CHUNKED
    return population("PPO", spaces, {"encoder_config": {"hidden_state_size": 16}}, hp)


def run_recurrent_by_hand():
    env, spaces = task()
    agent = recurrent_population(spaces)[0]
    collect_rollouts_recurrent(agent, env)
    assert np.isfinite(agent.learn())
    state = agent.get_initial_hidden_state(2)
    action, _, _, value, state = agent.get_action(env.reset()[0], hidden_state=state)
    assert action.shape == value.shape == (2,)


def run_recurrent_with_train():
    env, spaces = task()
    pop = recurrent_population(spaces)
    check_trained(*train_on_policy(env, "C", "PPO", pop, **BUDGET, **evolution()))


def log():
    rng = np.random.default_rng(0)
    return {
        "observations": rng.normal(size=(40, 4)).astype(np.float32),
        "actions": rng.integers(2, size=(40, 1)),
        "rewards": np.ones(40, np.float32),
        "terminals": np.arange(40) % 10 == 9,
    }


def run_offline_by_hand():
    (_, spaces), data, memory = task(), log(), ReplayBuffer(100)
    for i in range(39):
        step = Transition(
            obs=data["observations"][i],
            action=data["actions"][i],
            reward=data["rewards"][i],
            next_obs=data["observations"][i + 1],
            done=bool(data["terminals"][i]),
        )
        step = step.unsqueeze(0).to_tensordict()
        step.batch_size = [1]
        memory.add(step)
    assert len(memory) == 39 and np.isfinite(CQN(*spaces).learn(memory.sample(8)))


def run_offline_with_train():
    env, spaces = task()
    pop, budget = population("CQN", spaces), BUDGET | {"max_steps": 8, "evo_steps": 4}
    pop, fitnesses = train_offline(
        env, "C", log(), "CQN", pop, ReplayBuffer(100), **budget, **evolution()
    )
    assert [agent.steps[-1] for agent in pop] == [8, 8] and np.shape(fitnesses) == (2, 2)
