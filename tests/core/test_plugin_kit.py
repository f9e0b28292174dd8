"""The example plugin, from its wheel. `nox -s plugin_kit` does the same in a clean environment."""

import re
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import agilerl
import manual
from agilerl import testing
from agilerl.cli import main
from agilerl.cli.scaffold import write_plugin
from support import ROOT, environment, installed, python

KIT = ROOT / "examples" / "plugin"
USE = """
import manual, torch, types
from agilerl import testing
from agilerl.cli import main
from agilerl.plugin_api import ReplayBatch
from agilerl_munchausen.algorithm import loss

main(["algorithms"])
main(
    "train MunchausenDQN CartPole-v1 --steps 400 --population 4 --engine compiled --out run --quiet"
    " --selection truncation --set mutation.probabilities.shrink_perturb=1 --seed 0"
    " --set training.score_episodes=2 --set training.eval_steps=30".split()
)
main("resume run --steps 480 --quiet".split())
testing.check_learns("MunchausenDQN")
manual.run_page("docs/plugins.md", replace=("--set", "--quiet --set"))

# Equal values make π a half, and the soft value 0.1 ln 2 more than either.
given = types.SimpleNamespace
networks = given(actor=lambda x: x + 1, actor_target=lambda x: x)
one, zeros = torch.ones(1), torch.zeros(1, 2)
batch = ReplayBatch(obs=zeros, next_obs=zeros + 2, action=one, reward=one, discount=one / 2)
error = 1 - (1 - 0.9 * 0.0693147 + 0.5 * 2.0693147)
assert abs(loss(networks, batch, given(heat=0.1, habit=0.9)) - error**2) < 1e-5
"""


@pytest.mark.slow
def test_the_example_plugin_trains_and_is_named_once_it_is_gone():
    (wheel,) = WheelBuilder(str(KIT)).build(directory="dist", versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    done = python("-c", USE, env=environment(Path("site").absolute()))
    assert re.search(r"MunchausenDQN +agilerl-munchausen", done.stdout)
    assert "after 480 steps" in done.stdout and done.stderr == ""  # so it compiled
    assert '"kind": "shrink_perturb"' in Path("run/journal.jsonl").read_text()
    for reader, path in (
        (agilerl.load, "run"),
        (agilerl.resume, "run"),
        (agilerl.train, "run/config.yaml"),
    ):
        with pytest.raises(ImportError, match="from agilerl-munchausen, which is not installed"):
            reader(path)


def test_the_manual_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    files = [path for path in KIT.rglob("*") if path.suffix in (".py", ".toml")]
    sources = [path.read_text(encoding="utf-8") for path in files]
    steps = page.partition("## An on-policy algorithm")[0]
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", steps, re.DOTALL)
    assert len(blocks) >= 5
    assert [block for block in blocks if not any(block in source for source in sources)] == []


def test_a_new_plugin_installs_and_passes_the_contract():
    main(["plugins", "new", "my-learner"])
    (wheel,) = WheelBuilder("agilerl-my-learner").build(directory="dist", versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
    tests = "-m", "pytest", "-q", "-p", "no:cacheprovider", "agilerl-my-learner"
    assert "6 passed" in python(*tests, env=environment(Path("site").absolute())).stdout
    with pytest.raises(ValueError, match="already exists"):
        write_plugin("My_Learner")


@pytest.mark.parametrize("name", ["dqn", "llm", "tensor", "None", "../up", "2d", "a b", "a" * 65])
def test_a_name_that_could_not_work_is_refused(name):
    with pytest.raises(ValueError, match=r"is taken|letters and digits"):
        write_plugin(name)
    assert not list(Path().iterdir())


HOOKS = """
from agilerl.plugin_api import ON_POLICY, AlgorithmEntry, hookimpl

@hookimpl
def agilerl_algorithms():
    return [AlgorithmEntry("Reinforce", "reinforce:Reinforce", population=ON_POLICY)]
"""


def test_the_manuals_on_policy_algorithm_and_environment_keep_the_contract(tmp_path, caplog):
    for _, block in manual.blocks("docs/plugins.md"):
        if name := re.match(r"# (\S+)\n", block):
            Path(name[1]).write_text(block)
    Path("from_the_manual").mkdir()
    Path("from_the_manual/hooks.py").write_text(HOOKS)
    with installed(tmp_path, "from_the_manual"):
        testing.check_learns("Reinforce")
        testing.check_engines("Reinforce", ("compiled",))
        testing.check_environment("walks:Walks")
    assert "torch" not in caplog.text  # so every operator was compiled
