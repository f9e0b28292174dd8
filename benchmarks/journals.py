"""Seeded journals of every algorithm on every engine, to show that a change alters no result.

    python benchmarks/journals.py record FOLDER [PATTERN ...]    with the code before the change
    python benchmarks/journals.py compare FOLDER [PATTERN ...]   with the code after it

A pattern such as `DQN*` or `*-compiled` picks cases. Journals agree exactly only on one machine.
"""

import contextlib
import fnmatch
import json
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import agilerl

ROOT = Path(__file__).resolve().parents[1]
ENGINES = ("plain", "stacked", "compiled")
SPREAD, SPEAKER = "mpe2.simple_spread_v4", "mpe2.simple_speaker_listener_v4"
Case = tuple[str, object, dict[str, object]]


class Grid(gymnasium.Env):
    """A picture and a vector, with a mask. The reward is for naming the brightest corner."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (8, 8, 3), np.uint8), clock=spaces.Box(0, 9, (1,))
    )

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        super().reset(seed=seed)
        self.clock = 0
        return self._show()

    def _show(self) -> tuple:
        self.picture = self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)
        obs = {"picture": self.picture, "clock": np.array([self.clock], np.float32)}
        return obs, {"action_mask": np.arange(4) != self.clock % 4}

    def step(self, action: int) -> tuple:
        reward, self.clock = float(action == self.picture[::7, ::7, 0].argmax()), self.clock + 1
        obs, info = self._show()
        return obs, reward, self.clock == 6, False, info


def picture() -> gymnasium.Env:
    space = Grid.observation_space["picture"]
    return gymnasium.wrappers.TransformObservation(Grid(), lambda obs: obs["picture"], space)


def logged(task: str) -> dict[str, np.ndarray]:
    env, rows = gymnasium.make(task), []
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(500):
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def cases() -> Iterator[tuple[str, Case]]:
    slow = {"learn_step": 4}
    short = {"learn_step": 64, "batch_size": 32, "update_epochs": 2}
    offers = str(ROOT / "examples/bandits/offers.csv")
    on_engines: dict[str, Case] = {
        "DQN": ("DQN", "CartPole-v1", {"hyperparameters": slow}),
        "DQN-dict": ("DQN", Grid, {"hyperparameters": slow}),
        "DQN-cnn": ("DQN", picture, {"hyperparameters": slow}),
        "DQN-resnet": (
            "DQN",
            picture,
            {"hyperparameters": slow, "network": {"encoder_cls": "ResNet"}},
        ),
        "DQN-simba": ("DQN", "CartPole-v1", {"hyperparameters": slow, "network": {"simba": True}}),
        "Rainbow": ("Rainbow", "CartPole-v1", {"hyperparameters": slow}),
        "CQN": ("CQN", "CartPole-v1", {"dataset": logged("CartPole-v1"), "steps": 240}),
        "DDPG": ("DDPG", "Pendulum-v1", {"hyperparameters": slow}),
        "TD3": ("TD3", "Pendulum-v1", {"hyperparameters": slow}),
        "SAC": ("SAC", "Pendulum-v1", {"hyperparameters": slow}),
        "SAC-offline": ("SAC", "Pendulum-v1", {"dataset": logged("Pendulum-v1"), "steps": 120}),
        "PPO": ("PPO", "CartPole-v1", {"hyperparameters": short}),
        "PPO-box": ("PPO", "Pendulum-v1", {"hyperparameters": short | {"target_kl": 0.01}}),
        "PPO-lstm": ("PPO", "CartPole-v1", {"hyperparameters": short | {"recurrent": True}}),
        "MADDPG": ("MADDPG", SPEAKER, {"hyperparameters": {"learn_step": 8}}),
        "MATD3": ("MATD3", SPEAKER, {"hyperparameters": {"learn_step": 8}}),
        "IPPO": ("IPPO", SPREAD, {"hyperparameters": short}),
        "MAPPO": ("MAPPO", SPEAKER, {"hyperparameters": short}),
        "NeuralUCB": ("NeuralUCB", offers, {"label": "offer", "steps": 360}),
        "NeuralTS": ("NeuralTS", offers, {"label": "offer", "steps": 360}),
    }
    for name, (algorithm, task, options) in on_engines.items():
        for engine in ENGINES:
            yield f"{name}-{engine}", (algorithm, task, options | {"engine": engine})
    yield "DQN-target", ("DQN", "CartPole-v1", {"hyperparameters": slow, "target": 12})
    yield "PPO-halving", ("PPO", "CartPole-v1", {"hyperparameters": short, "target": 400})
    yield "selfplay-DQN", ("DQN", "classic/tictactoe-v3", {"hyperparameters": slow})
    yield "selfplay-PPO", ("PPO", "classic/tictactoe-v3", {"hyperparameters": short})
    for name in ("GRPO", "GSPO", "CISPO", "LLMPPO", "LLMREINFORCE", "DPO", "SFT", "ILQL", "BC_LM"):
        yield f"llm-{name}", (name, None, {})


def language_case(algorithm: str) -> Case:
    """On the tiny model of the tests."""
    sys.path.insert(0, str(ROOT / "tests"))
    language = import_module("language")
    values: dict[str, object] = {"lr": (5e-3, 3e-2), "max_output_tokens": 4}
    options = {"model": language.saved_model(), "steps": 24, "hyperparameters": values}
    if algorithm in ("ILQL", "BC_LM"):
        return algorithm, language.logged_games(60), options
    if algorithm in ("GRPO", "GSPO", "CISPO"):
        values["group_size"] = 4
    if algorithm not in ("DPO", "SFT"):
        options["reward"] = language.digits
    return algorithm, language.rows(48), options


def journal(algorithm: str, task: object, options: dict[str, object]) -> object:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if task is None:
            algorithm, task, options = language_case(algorithm)
        keywords: dict = {"steps": 1200, "population": 3, "seed": 1, "progress": False} | options
        settings = {"training.score_episodes": 4, "tournament_selection.turnover": 1}
        if "target" in options:
            del settings["tournament_selection.turnover"]
        if "model" not in options and "label" not in options:
            settings["training.eval_steps"] = 30
        run = agilerl.train(algorithm, task, settings=settings, **keywords)
    rows = [{key: value for key, value in row.items() if key != "seconds"} for row in run.journal]
    return json.loads(json.dumps({"generations": rows, "score": run.score}))


def differences(old: object, new: object, path: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}/{key}")
    elif old != new:
        yield f"{path}: {old} became {new}"[:200]


def main(mode: str, folder: str, *patterns: str) -> int:
    logging.getLogger("agilerl").setLevel(logging.ERROR)
    Path(folder).mkdir(exist_ok=True)
    changed = 0
    for name, case in cases():
        if patterns and not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            continue
        file, started = Path(folder, f"{name}.json"), time.perf_counter()
        found, verdict = journal(*case), "recorded"
        if mode == "record":
            file.write_text(json.dumps(found))
        else:
            verdict = next(differences(json.loads(file.read_text()), found), "same")
            changed += verdict != "same"
        print(f"{name:22} {time.perf_counter() - started:5.1f} s  {verdict}", flush=True)
    return int(changed > 0)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("record", "compare"):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
