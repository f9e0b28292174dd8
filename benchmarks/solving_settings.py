"""The cases of the time-to-solved benchmark, and Stable-Baselines3's settings for them."""

import math
from typing import Any

BUDGETS = {
    ("DQN", "CartPole-v1"): 50_000,
    ("DQN", "Acrobot-v1"): 100_000,
    ("DQN", "MountainCar-v0"): 120_000,
    ("DQN", "LunarLander-v3"): 100_000,
    ("PPO", "Acrobot-v1"): 1_000_000,
    ("PPO", "LunarLander-v3"): 1_000_000,
    ("TD3", "Pendulum-v1"): 20_000,
    ("TD3", "LunarLanderContinuous-v3"): 300_000,
}
"""The steps of one run in the RL Zoo. They are also a trial's in the search."""
WRONG_DEFAULTS = {"Swimmer-v4": 250, "MountainCarContinuous-v0": 90}
"""The targets of two tasks that PPO's defaults do not solve. They are for the search alone."""
BUDGETS |= {("PPO", "Swimmer-v4"): 500_000, ("PPO", "MountainCarContinuous-v0"): 100_000}

_DQN_COLUMNS = (
    *("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma"),
    *("target_update_interval", "train_freq", "gradient_steps"),
    *("exploration_final_eps", "exploring_steps"),
)
_DQN = {
    "CartPole-v1": (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.04, 8_000),
    "Acrobot-v1": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.1, 12_000),
    "LunarLander-v3": (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.1, 12_000),
    "MountainCar-v0": (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.07, 24_000),
}
_PPO: dict[str, dict[str, Any]] = {
    "Acrobot-v1": {"n_steps": 256, "gae_lambda": 0.94, "scaled": True},
    "LunarLander-v3": {"n_steps": 1024, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
}
_TD3 = {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000, "noise": 0.1}


def tuned(algorithm: str, task: str) -> dict[str, Any]:
    """The RL Zoo's. All else is the library's default."""
    if algorithm == "DQN":
        return dict(zip(_DQN_COLUMNS, _DQN[task], strict=True)) | _network([256, 256])
    if algorithm == "PPO":
        return {"n_envs": 16, "n_epochs": 4} | _PPO[task]
    return _TD3 | _network([400, 300])


def searched(
    algorithm: str,
    trial: Any,
    values: dict[str, Any],
    ranges: dict[str, Any],
    lanes: int,
    continuous: bool,
) -> dict[str, Any]:
    """A draw from agilerl's `ranges`, with its `values` for the rest, in the library's terms.

    The library has no held discrete noise, no double targets, and one learning rate in TD3.
    """

    def draw(name: str) -> Any:
        if name not in ranges:
            return values[name]
        if "choices" in (own := ranges[name]):
            return trial.suggest_categorical(name, own["choices"])
        if own["scale"] == "horizon":
            return 1 - trial.suggest_float(name, 1 - own["max"], 1 - own["min"], log=True)
        suggest = trial.suggest_int if own["dtype"] == "int" else trial.suggest_float
        return suggest(name, own["min"], own["max"], log=True)

    width, depth = trial.suggest_int("width", 48, 64), trial.suggest_int("depth", 2, 3)
    settings = _network([width] * depth) | {name: draw(name) for name in ("batch_size", "gamma")}
    if algorithm == "PPO":
        names = {"learning_rate": "lr", "clip_range": "clip_coef", "n_epochs": "update_epochs"}
        names |= {name: name for name in ("gae_lambda", "ent_coef", "vf_coef", "max_grad_norm")}
        settings |= {"n_envs": 8, "n_steps": values["learn_step"] // 8, "scaled": True}
        if continuous and (hold := round(draw("noise_hold"))) > 1:  # its nearest to held noise
            settings |= {"use_sde": True, "sde_sample_freq": hold}
        return settings | {theirs: draw(ours) for theirs, ours in names.items()}
    settings |= {"n_steps": draw("n_step"), "tau": draw("tau"), "buffer_size": 400_000}
    settings |= {"train_freq": 4, "gradient_steps": round(4 / values["learn_step"])}
    if algorithm == "TD3":
        settings |= {"learning_rate": draw("lr_actor"), "learning_starts": values["random_steps"]}
        return settings | {"noise": draw("expl_noise"), "correlated": draw("O_U_noise")}
    floor = draw("eps_end")
    settings |= {"learning_rate": draw("lr"), "exploration_final_eps": floor}
    settings |= {"exploring_steps": lanes * math.log(floor) / math.log(draw("eps_decay"))}
    # It moves the target once for each step, where agilerl does for each update.
    tau = 1 - (1 - settings["tau"]) ** (1 / values["learn_step"])
    return settings | {"tau": tau, "target_update_interval": 1}


def _network(widths: list[int]) -> dict[str, Any]:
    return {"policy_kwargs": {"net_arch": widths}}
