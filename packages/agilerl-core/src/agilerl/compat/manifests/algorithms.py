"""The names of AgileRL's algorithms, and its defaults where they differ from ours."""

from agilerl.compat.manifests.draft import Draft
from agilerl.plugins.registry import canonical

Values = dict[str, object]
_DQN: Values = {"learn_step": 5, "tau": 1e-3, "lr": 1e-4}
_NOISE: Values = {"learn_step": 5, "o_u_noise": True, "expl_noise": 0.1, "dt": 0.01, "n_step": 1}
_DDPG: Values = _NOISE | {"lr_actor": 1e-4, "lr_critic": 1e-3, "share_encoders": False}
_MADDPG: Values = _NOISE | {"lr_actor": 1e-3, "lr_critic": 1e-2, "tau": 0.01}
_PPO: Values = {"batch_size": 64, "learn_step": 4096, "lr": 1e-4, "gamma": 0.99}
_PPO |= {"action_std_init": 0.6, "ent_coef": 0.01, "update_epochs": 4}
_LANGUAGE: Values = {"batch_size": 16, "max_grad_norm": 0.1}
_SAMPLING: Values = _LANGUAGE | {"beta": 1e-3, "top_k": 50, "use_separate_reference_adapter": True}
_GRPO: Values = _SAMPLING | {"temperature": 0.9, "lr": 5e-7, "clip_coef": 0.2, "group_size": 8}
_GRPO |= {"adv_norm": "mean_only"}
_DEFAULTS: dict[str, Values] = {
    "DQN": _DQN,
    "RainbowDQN": _DQN | {"beta": 0.4, "v_min": -10, "v_max": 10},
    "CQN": _DQN | {"double": False},
    "DDPG": _DDPG | {"tau": 1e-3},
    "TD3": _DDPG | {"tau": 5e-3},
    "PPO": _PPO,
    "IPPO": _PPO,
    "MADDPG": _MADDPG | {"policy_freq": 1},
    "MATD3": _MADDPG,
    "NeuralUCB": {"reg": 0.000625},
    "NeuralTS": {"reg": 0.000625, "lr": 3e-3},
    "GRPO": _GRPO,
    "GSPO": _GRPO,
    "CISPO": _GRPO,
    "LLMPPO": _SAMPLING | {"max_grad_norm": 1.0, "lr_actor": 5e-7, "lr_critic": 5e-5},
    "LLMREINFORCE": _SAMPLING | {"max_grad_norm": 1.0, "lr": 5e-7},
    "DPO": _LANGUAGE | {"lr": 5e-6, "nll_alpha": 1.0, "use_separate_reference_adapter": True},
    "SFT": _LANGUAGE | {"lr": 5e-5},
}


def translate_name(draft: Draft) -> None:
    if canonical(str(draft.get("algorithm.name"))) == "recurrentppo":
        draft.has_their_keys = True
        draft.set("algorithm.name", "PPO")
        draft.default("algorithm.recurrent", True)
        draft.default("algorithm.learn_step", 8192)


def add_defaults(draft: Draft, algorithm: str) -> None:
    names = draft.hyperparameters
    given = {names.get(k) for k, value in draft.mapping("algorithm").items() if value is not None}
    for key, value in _DEFAULTS.get(algorithm, {}).items():
        if names[key] not in given:
            draft.set(f"algorithm.{key}", value)
