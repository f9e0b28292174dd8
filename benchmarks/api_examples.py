"""A small object of each of our classes, on which `api.py` looks for AgileRL's members."""

import pkgutil
import runpy
from pathlib import Path
from typing import Any

import gymnasium
import torch
from gymnasium import spaces

PROGRAMS = Path(__file__).parents[1] / "tests/programs"


def make(path: str, *arguments: object, **options: object) -> Any:
    return pkgutil.resolve_name(f"agilerl.{path}")(*arguments, **options)


def examples() -> list[object]:
    """The first is a team, which also stands for the wrappers that return the agent itself."""
    box, two, ids = spaces.Box(-1, 1, (2,)), spaces.Discrete(2), ["a_0", "a_1"]
    custom, language, teams = (
        runpy.run_path(str(PROGRAMS / f"{name}.py")) for name in ("custom", "language", "teams")
    )
    model, tokenizer, rows = language["model"](), language["tokenizer"](), language["rows"]()
    own, memory = custom["QLearner"](box, two), make("components.ReplayBuffer", 1)
    discrete = "DQN CQN RainbowDQN PPO NeuralUCB NeuralTS"
    with_model = "GRPO GSPO CISPO DPO SFT LLMPPO LLMREINFORCE ILQL"
    return [
        *(make(f"algorithms.{a}", [box] * 2, [box] * 2, ids) for a in ("MADDPG", "MATD3", "IPPO")),
        own,
        own.optimizer,
        *(make(f"algorithms.{name}", box, two) for name in discrete.split()),
        *(make(f"algorithms.{name}", box, box) for name in ("DDPG", "TD3")),
        *(make(f"algorithms.{name}", actor_network=model) for name in with_model.split()),
        make("algorithms.core.registry.RLParameter", 1, 2),
        own.hp_config,
        make("hpo.Mutations", 1, 0, 0, 0, 0, 0),
        make("hpo.TournamentSelection", 2, True, 2),
        memory,
        make("components.PrioritizedReplayBuffer", 1),
        make("components.MultiStepReplayBuffer", 1),
        make("components.MultiAgentReplayBuffer", 1, ["obs"], ids),
        make("components.sampler.Sampler", memory),
        make("modules.EvolvableModule", "cpu"),
        make("modules.EvolvableMLP", 1, 1, [1]),
        make("modules.EvolvableCNN", [1, 1, 1], 1, [1], [1], [1]),
        make("modules.EvolvableLSTM", 1, 1, 1),
        make("modules.EvolvableSimBa", 1, 1, 2, 1),
        make("modules.EvolvableResNet", [1, 1, 1], 1, 1, 1, 1, 1),
        make("modules.EvolvableMultiInput", spaces.Dict(x=box), 1),
        make("modules.ModuleDict"),
        make("modules.GumbelSoftmax"),
        make("modules.dummy.DummyEvolvable", "cpu", torch.nn.ReLU()),
        make("wrappers.make_evolvable.MakeEvolvable", torch.nn.Linear(1, 1), torch.zeros(1, 1)),
        *(make(f"networks.{name}", box) for name in ("EvolvableNetwork", "ValueNetwork")),
        *(make(f"networks.{name}", box, two) for name in ("QNetwork", "StochasticActor")),
        *(make(f"networks.{n}", box, box) for n in ("ContinuousQNetwork", "DeterministicActor")),
        make("networks.RainbowQNetwork", box, two, torch.linspace(0, 1, 2)),
        make("wrappers.learning.Skill", gymnasium.make("CartPole-v1")),
        make("wrappers.learning.BanditEnv", [[0]], [0]),
        make("vector.pz_async_vec_env.AsyncPettingZooVecEnv", [teams["make_env"]]),
        make("llm_envs.ReasoningGym", rows, rows, tokenizer, language["reward"]),
        *(make(f"llm_envs.{name}", rows, rows, tokenizer) for name in ("PreferenceGym", "SFTGym")),
        make("llm_envs.TokenObservationWrapper", language["Game"](), tokenizer, 1),
    ]
