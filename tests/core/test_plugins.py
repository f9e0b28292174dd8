"""Plugins are real distributions here: a module and its metadata, found by a new interpreter."""

import ast
import importlib
import inspect
import json
from pathlib import Path

import pytest

import agilerl
from agilerl.plugins.paths import COMPAT_PATHS
from support import ROOT, environment, python

HEAD = "from agilerl.plugin_api import AlgorithmEntry, Entry, hookimpl\n"
GOOD = """
@hookimpl
def agilerl_algorithms():
    return [AlgorithmEntry("Soft-Q", "soft:SoftQ", aliases=("SoftQ",))]
@hookimpl
def agilerl_mutations():
    return [Entry("cool", "soft:cool")]
@hookimpl
def agilerl_selections():
    return [Entry("first", "soft:First")]
@hookimpl
def agilerl_reporters():
    return [Entry("tally", "soft:Tally"), Entry("needy", "soft:Tally", needs=("not-installed",))]
@hookimpl
def agilerl_import_paths():
    return [Entry("agilerl.algorithms.soft_q", "soft")]
"""
SOFT = """
from agilerl.algorithms import DQN
from agilerl.plugin_api import Hyperparameter, Phase

def loss(networks, batch, hp):
    value = hp.heat * (networks.actor_target(batch.next_obs) / hp.heat).logsumexp(-1)
    q = networks.actor(batch.obs).gather(1, batch.action[:, None])[:, 0]
    return (q - batch.reward - batch.discount * value) ** 2

class SoftQ(DQN):
    algo = "Soft-Q"
    heat = Hyperparameter(0.1, "Temperature.", above=0)
    phases = (Phase("loss", ("actor",), loss, targets=("actor",)),)

def cool(agent, rng, settings):
    agent.heat /= 2
    return {"heat": agent.heat}

class First:
    def __init__(self, places):
        self.places = places
    def parents(self, members, rng):
        return [0] * self.places

class Tally:
    def __init__(self, path):
        self.file = open(path, "w")
    def record(self, event):
        print(event["event"], file=self.file)
    def close(self):
        self.file.close()
"""


def install(name, code, requires=()):
    metadata = Path("site", f"{name.replace('-', '_')}-1.0.dist-info")
    metadata.mkdir(parents=True)
    lines = [f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {need}" for need in requires)]
    (metadata / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines]))
    module = name.replace("-", "_") + "_hooks"
    (metadata / "entry_points.txt").write_text(f"[agilerl]\n{module} = {module}\n")
    Path("site", f"{module}.py").write_text(HEAD + code)


def run(*arguments, check=True):
    return python(*arguments, env=environment(Path("site").absolute()), check=check)


def test_a_strangers_algorithm_mutation_selection_and_reporter():
    install("good", GOOD)
    Path("site/soft.py").write_text(SOFT)
    options = "--steps 400 --population 2 --engine compiled --selection first --out run --quiet"
    settings = "--set mutation.probabilities.cool=1 --set reporters.tally.path=tally.txt"
    settings += " --set training.score_episodes=3 --set training.eval_steps=60"
    done = run("-m", "agilerl", "train", "soft q", "CartPole-v1", *f"{options} {settings}".split())
    assert done.stderr == ""  # so it compiled
    last = json.loads(Path("run/journal.jsonl").read_text().splitlines()[-2])
    assert [member["hyperparameters"]["heat"] for member in last["members"]] == [0.1, 0.05]
    assert Path("tally.txt").read_text().split() == ["start", *["generation"] * 5, "result"]
    run(
        "-c",
        "import agilerl, soft; from agilerl.algorithms import SoftQ as a;"
        "from agilerl.algorithms.soft_q import SoftQ as b;"
        "assert a is b is soft.SoftQ is type(agilerl.load('run'))",
    )
    with pytest.raises(ValueError, match="'Soft-Q' comes from good, which is not installed"):
        agilerl.load("run")


def test_broken_plugins_are_shown_and_harm_no_other():
    install("good", GOOD)
    install("agilerl-bandits", "import pandas_is_absent")
    install("misspelt", "@hookimpl\ndef agilerl_algoritms(): return []")
    install("sloppy", "@hookimpl\ndef agilerl_algorithms(): return ['PPO']")
    rows = json.loads(run("-m", "agilerl", "plugins", "--json").stdout)["plugins"]
    errors = {row["distribution"]: row["error"] for row in rows}
    assert errors["good"] is errors["agilerl-core"] is None
    assert "pandas_is_absent" in errors["agilerl-bandits"]
    assert "agilerl_algoritms" in errors["misspelt"]
    assert "AlgorithmEntry" in errors["sloppy"]
    assert "Soft-Q" in run("-m", "agilerl", "algorithms").stdout
    assert "pandas_is_absent" in run("-m", "agilerl", "algorithms", "NeuralTS", check=False).stderr
    assert (
        "No module named 'soft'" in run("-m", "agilerl", "algorithms", "SoftQ", check=False).stderr
    )
    needy = "from agilerl.plugins.registry import registry; registry().load('reporter', 'needy')"
    assert "pip install not-installed" in run("-c", needy, check=False).stderr


def test_a_mismatch_of_versions_is_explained():
    install("newer", "REQUIRES_API = 3\n@hookimpl\ndef agilerl_novelties(): return []")
    install("eager", "from agilerl.plugin_api import Novelty")
    install("vague", "REQUIRES_API = '1.x'")
    listing = json.loads(run("-m", "agilerl", "plugins", "--json").stdout)
    rows = {row["distribution"]: row for row in listing["plugins"]}
    assert listing["api"] == rows["agilerl-bandits"]["requires_api"] == 2
    assert "needs plugin API 3, but this agilerl offers 2. Upgrade" in rows["newer"]["error"]
    assert "may need a plugin API newer than 2" in rows["eager"]["error"]
    assert "whole number" in rows["vague"]["error"]
    assert "needs plugin API 3" in run("-m", "agilerl", "algorithms", "Novel", check=False).stderr


def test_two_claims_to_one_name_are_an_error_that_names_both():
    install("rival", "@hookimpl\ndef agilerl_algorithms(): return [AlgorithmEntry('dqn', 'a:b')]")
    done = run("-m", "agilerl", "algorithms", "DQN", check=False)
    assert done.returncode == 2 and "agilerl-core" in done.stderr and "rival" in done.stderr


def test_flags_and_listings_import_nothing_heavy():
    install("good", GOOD)
    script = """
import sys, agilerl
from agilerl.cli import main
flags = [getattr(agilerl, name) for name in agilerl.__all__ if name.isupper()]
main(["plugins"]), main(["algorithms"]), main(["--help"])
assert not {"torch", "numpy", "gymnasium", "transformers", "soft"} & set(sys.modules)
"""
    assert "Soft-Q" in run("-c", script).stdout


def test_flags_follow_installed_metadata():
    install("agilerl-marl", "", requires=["agilerl-core", "pytest", "absent; extra == 'more'"])
    install("agilerl-llm", "", requires=["agilerl-core", "torch", "absent"])
    names = "HAS_MARL_DEPENDENCIES, HAS_LLM_DEPENDENCIES, HAS_BANDIT_DEPENDENCIES"
    shown = run("-c", f"from agilerl import {names}; print({names})").stdout
    assert shown.split() == ["True", "False", "True"]
    assert agilerl.get_extra_dependencies("agilerl", "wandb") == ["wandb"]
    assert agilerl.LLM_PACKAGES == ["accelerate", "datasets", "peft", "transformers"]


def test_without_a_plugin_its_names_and_flags_name_the_extra():
    script = """
import importlib_metadata as metadata, pytest
found = metadata.distributions
hidden = ("agilerl-llm", "agilerl-marl", "agilerl-bandits")
metadata.distributions = lambda **query: (d for d in found(**query) if d.name not in hidden)
import agilerl
from agilerl.cli import main
assert not agilerl.HAS_LLM_DEPENDENCIES
for path in (
    "algorithms GRPO", "algorithms.grpo GRPO", "algorithms.core LLMAlgorithm", "llm_envs SFTGym",
    "utils.algo_utils CosineLRScheduleConfig", "utils.utils save_llm_checkpoint",
):
    with pytest.raises(ImportError, match=r"agilerl\\[llm\\]"):
        exec("from agilerl.{} import {}".format(*path.split()))
for path in (
    "algorithms MADDPG", "vector.pz_async_vec_env AsyncPettingZooVecEnv", "self_play SelfPlay",
    "algorithms.core MultiAgentRLAlgorithm", "utils.utils make_multi_agent_vect_envs",
):
    with pytest.raises(ImportError, match=r"agilerl\\[marl\\]"):
        exec("from agilerl.{} import {}".format(*path.split()))
for path in (
    "algorithms NeuralUCB", "algorithms.neural_ts_bandit NeuralTS", "wrappers.learning BanditEnv",
    "training.train_bandits train_bandits",
):
    with pytest.raises(ImportError, match=r"agilerl\\[bandits\\]"):
        exec("from agilerl.{} import {}".format(*path.split()))
main(["train", "GRPO", "sums.jsonl", "--model", "any"])
"""
    done = python("-c", script, check=False)
    assert done.returncode == 2 and "GRPO needs the agilerl[llm] extra" in done.stderr


def test_editors_see_the_import_paths_that_python_resolves():
    root, stubs = ROOT / "packages/agilerl-core/src/agilerl-stubs", {}
    for file in root.rglob("*.pyi"):
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        imports = ast.parse(file.read_text()).body
        stubs[module] = {(n.module, alias.asname) for n in imports for alias in n.names}
    assert stubs == {
        module: {(f"agilerl.{home}", name) for home in homes for name in homes[home].split()}
        for module, homes in COMPAT_PATHS.items()
        if not has_a_file(module)
    }
    for module in filter(has_a_file, COMPAT_PATHS):  # these declare their own
        source = inspect.getsource(importlib.import_module(f"agilerl.{module}"))
        block = next(node for node in ast.parse(source).body if isinstance(node, ast.If))
        declared = {alias.name for node in block.body for alias in node.names}
        assert declared == set(" ".join(COMPAT_PATHS[module].values()).split())


def has_a_file(module):
    return hasattr(importlib.import_module(f"agilerl.{module}"), "__file__")


def test_every_path_imports_in_each_usual_way_and_its_names_reach_a_spawned_process():
    script = """
import multiprocessing, pickle, sys
from agilerl.plugins.paths import COMPAT_PATHS

if __name__ == "__main__":
    import agilerl.components, agilerl.hpo
    assert agilerl.components.replay_buffer.ReplayBuffer and agilerl.hpo.mutation.Mutations
    values = []
    for path, homes in COMPAT_PATHS.items():
        path, names, starred = f"agilerl.{path}", " ".join(homes.values()).split(), {}
        exec("from {} import {} as module".format(*path.rsplit(".", 1)))
        exec(f"import {path}")
        exec(f"from {path} import *", starred)
        assert eval(path) is module is sys.modules[path]
        if hasattr(module, "__file__"):  # it has names of its own, and stars only those
            starred = {name: getattr(module, name) for name in names}
        assert set(starred) - {"__builtins__"} == set(names)
        values += [starred[name] for name in names]
        assert all(getattr(module, name) is starred[name] for name in names)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(pickle.loads, [pickle.dumps(values)]) == values
"""
    Path("paths.py").write_text(script)
    python("paths.py")
