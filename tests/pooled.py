"""What each of two launched processes runs. Nothing that they build has a seed in common."""

import gymnasium
import numpy as np
import torch
from accelerate import Accelerator
from gymnasium.spaces import Box, Discrete

import agilerl
from agilerl.algorithms import PPO, TD3, NeuralUCB, RainbowDQN
from agilerl.components import PrioritizedReplayBuffer, ReplayBuffer
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.training.train_bandits import train_bandits
from agilerl.training.train_off_policy import train_off_policy
from agilerl.training.train_on_policy import train_on_policy
from agilerl.utils.utils import make_vect_envs
from agilerl.wrappers.learning import BanditEnv
from support import SMALL_RUN, dqn, random_batch


def states(members):
    return [member.state_dict() | {"rng": None} for member in members]


def main():
    accelerator, loops = Accelerator(cpu=True), {}
    rank = accelerator.process_index
    torch.manual_seed(rank)

    agent = dqn(seed=rank, rescale=False, accelerator=accelerator)
    for seed in range(3):
        agent.learn({name: column[rank::2] for name, column in random_batch(seed=seed).items()})
    halves = agent.clone().actor.state_dict()
    pop = [agent, agent.clone(1)]
    pop[0].fitness, pop[1].fitness = [rank], [1 - rank]
    pop = Mutations(0, 1, 0.5, 1, 0, 1).mutation(TournamentSelection(2, True, 2).select(pop)[1])
    assert pop[0].index == 1

    def options():
        evolving = {"tournament": TournamentSelection(2, True, 2)}
        evolving["mutation"] = Mutations(0, 1, 0.5, 1, 0, 1)
        saving = {"save_elite": True, "elite_path": f"saved-{rank}.pt", "verbose": False}
        steps = {"max_steps": 120, "evo_steps": 40, "eval_steps": 20}
        return evolving | saving | steps | {"accelerator": accelerator}

    def spoiled():  # so that the processes have different numbers of usable steps
        rng = np.random.default_rng(rank)
        return gymnasium.wrappers.TransformReward(
            gymnasium.make("CartPole-v1"), lambda r: np.nan if rng.random() < 0.01 * rank else r
        )

    memory = PrioritizedReplayBuffer(500)
    few = {"batch_size": 16, "learn_step": 10}
    for kind, task, buffer in ((RainbowDQN, "CartPole-v1", memory), (TD3, "Pendulum-v1", None)):
        env = make_vect_envs(task, 2 + rank)
        members = kind.population(2, env.single_observation_space, env.single_action_space, **few)
        buffer = ReplayBuffer(500) if buffer is None else buffer
        loops[kind.algo] = train_off_policy(env, "", "", members, buffer, **options())
    env = gymnasium.vector.SyncVectorEnv([spoiled] * 2)
    spaces = env.single_observation_space, env.single_action_space
    members = PPO.population(2, *spaces, batch_size=13, target_kl=1e-4, accelerator=accelerator)
    loops["PPO"] = train_on_policy(env, "", "", members, **options())
    features = np.random.default_rng(0).normal(size=(50, 2))
    env = BanditEnv(features, features[:, 0] > 0)
    members = NeuralUCB.population(2, Box(-9, 9, env.context_dim), Discrete(2), learn_step=1)
    loops["NeuralUCB"] = train_bandits(env, "", "", members, ReplayBuffer(500), **options())

    settings = SMALL_RUN | {"training.evo_steps": 50, "training.eval_steps": 20, "learn_step": 10}
    common = {"accelerator": accelerator, "progress": False}
    agilerl.train(
        "DQN", "CartPole-v1", steps=200, population=2, out="run", settings=settings, **common
    )
    run = agilerl.resume("run", steps=300, **common)
    found = {
        "halves": halves,
        "selected": states([*pop, run.best]),
        "loops": {name: (states(members), rows) for name, (members, rows) in loops.items()},
        "experience": memory.state_dict()["columns"]["obs"][:5].tolist(),
        "history": run.journal,
    }
    torch.save(found, f"found-{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
