"""Every algorithm on whichever GPU torch has. `test_without_one.py` simulates one."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import transformers

import agilerl
import language
from agilerl.devices import captures_graphs, gpu
from agilerl.plugins.registry import registry
from support import assert_same_runs, with_slow

pytestmark = pytest.mark.skipif(gpu() is None, reason="needs a GPU")
SETTINGS = {f"training.{key}": 2 for key in ("score_episodes", "eval_episodes")}
PLAYING = SETTINGS | {"training.eval_steps": 3}
SPREAD = "mpe2.simple_spread_v4"


def logged(width, actions):
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (61, width)).astype(np.float32)
    columns = {"observations": obs[:-1], "next_observations": obs[1:], "rewards": rng.random(60)}
    return columns | {"actions": actions(rng), "terminals": np.arange(60) % 10 == 9}


def playing(task, hyperparameters, config=None):
    settings = PLAYING | {"environment.num_envs": 2, "environment.vectorization": "sync"}
    settings |= {"environment.config": config} if config else {}
    return {"task": task}, {"hyperparameters": {"batch_size": 4} | hyperparameters}, settings


def off_policy(task, config=None, **hyperparameters):
    return playing(task, {"learn_step": 3} | hyperparameters, config)


def on_policy(task, config=None, **hyperparameters):
    return playing(task, {"learn_step": 8, "update_epochs": 1} | hyperparameters, config)


def offline(task, width, actions):
    objects, options, settings = playing(task, {})
    return objects | {"dataset": logged(width, actions)}, options, settings


def torques():
    return offline("Pendulum-v1", 3, lambda rng: rng.uniform(-2, 2, (60, 1)))


def bandit():
    x = np.random.default_rng(0).normal(size=(60, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "arm": x[:, 0] > 0})
    return {"task": table}, {"label": "arm", "hyperparameters": {"batch_size": 4}}, SETTINGS


def text(task, hyperparameters=(), **objects):
    values = {"batch_size": 4, "max_output_tokens": 2, **dict(hyperparameters)}
    options = {"model": language.saved_model(), "hyperparameters": values}
    options["lora"] = {"r": 8, "lora_dropout": 0.1, "target_modules": ["q_proj"]}
    return {"task": task, **objects}, options, SETTINGS


def sampling(**hyperparameters):
    return text(language.rows(), hyperparameters, reward=language.digits)


PAIR = {"N": 2}
CONTINUOUS = PAIR | {"continuous_actions": True}
CASES = {
    "DQN": lambda: off_policy("CartPole-v1", n_step=2),
    "RainbowDQN": lambda: off_policy("CartPole-v1"),
    "CQN": lambda: offline("CartPole-v1", 4, lambda rng: rng.integers(2, size=60)),
    "DDPG": lambda: off_policy("Pendulum-v1", random_steps=2),
    "TD3": lambda: off_policy("Pendulum-v1", random_steps=2),
    "SAC": lambda: off_policy("Pendulum-v1", random_steps=2),
    "PPO": lambda: on_policy("Pendulum-v1"),
    "PPO recurrent": lambda: on_policy("CartPole-v1", recurrent=True, max_seq_len=2, target_kl=9),
    "BC": torques,
    "TD3BC": torques,
    "IQL": torques,
    "ContinuousCQL": torques,
    "MADDPG": lambda: off_policy(SPREAD, PAIR, random_steps=2),
    "MATD3": lambda: off_policy(SPREAD, CONTINUOUS, random_steps=2, share_policies=True),
    "VDN": lambda: off_policy(SPREAD, PAIR),
    "QMIX": lambda: off_policy(SPREAD, PAIR),
    "QMIX recurrent": lambda: off_policy(SPREAD, PAIR, recurrent=True, max_seq_len=4),
    "IPPO": lambda: on_policy(SPREAD, CONTINUOUS),
    "MAPPO": lambda: on_policy(SPREAD, PAIR),
    "NeuralUCB": bandit,
    "NeuralTS": bandit,
    "GRPO": lambda: sampling(group_size=2, beta=0.1),
    "GSPO": lambda: sampling(group_size=2, top_p=0.9, repetition_penalty=1.1),
    "CISPO": lambda: sampling(group_size=2, min_output_tokens=1),
    "LLMPPO": lambda: text(language.Digits),
    "LLMREINFORCE": sampling,
    "DPO": lambda: text(language.rows()),
    "SFT": lambda: text(language.rows()),
    "ILQL": lambda: text(language.logged_games(30)),
    "BC_LM": lambda: text(language.logged_games(30)),
}


def test_every_algorithm_has_a_case():
    assert {entry.name for _, entry in registry().entries("algorithm")} <= CASES.keys()


@pytest.mark.parametrize("case", with_slow(CASES, "PPO recurrent", "QMIX recurrent"))
def test_it_agrees_with_the_cpu_trains_resumes_exactly_and_exports(case, caplog):
    name, (objects, options, settings) = case.split()[0], CASES[case]()
    is_text = "model" in options
    steps, mutations = 2 if is_text else 8, {"params_mut": 1, "rl_hp_mut": 1}
    mutations |= {"arch_mut": 9} if name in ("DQN", "SFT") else {}  # each shape is traced anew
    options |= objects | {"population": 2, "steps": 4 * steps, "seed": 0, "progress": False}
    options |= {"settings": settings | {"training.evo_steps": steps}}
    options["settings"] |= {"mutation.probabilities": mutations}
    options |= {} if is_text else {"engine": "compiled"}
    chosen = "auto" if is_text or captures_graphs(gpu()) else gpu()  # `auto` compares with the CPU

    run = agilerl.train(name, **options, device=chosen, out="whole")
    assert run.best.device.type == gpu().type, caplog.text
    assert run.updates
    assert "slower" not in caplog.text
    shutil.copytree("whole", "again")
    max(Path("again/checkpoints").glob("generation-*")).unlink()
    agilerl.resume("again", **objects, progress=False)
    assert_same_runs("whole", "again")

    assert agilerl.load("whole").device.type == "cpu"
    if name == "ILQL" or registry().find("algorithm", name).task_loader in ("bandit", "pettingzoo"):
        # These have no export but the saved agent.
        return
    if is_text:
        agilerl.export(run.best, merged="merged")
        assert transformers.AutoModelForCausalLM.from_pretrained("merged").num_parameters()
    else:
        agilerl.export(run.best, onnx="policy.onnx")
        assert onnxruntime.InferenceSession("policy.onnx").get_outputs()
