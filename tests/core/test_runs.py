import functools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from torch import nn

import agilerl
from agilerl import storage
from agilerl.cli import main
from agilerl.hpo import TournamentSelection
from agilerl.runs.folder import RunFolder
from agilerl.training.champion import Champion, challenge
from support import (
    SMALL_RUN,
    Counter,
    assert_same,
    assert_same_runs,
    dqn,
    environment,
    python,
    saved_replay,
)

SETTINGS = SMALL_RUN | {
    "training.evo_steps": 100,
    "training.eval_steps": 60,
    "replay_buffer.max_size": 700,
}
FEW_UPDATES = {"learn_step": 25}  # they are most of a short run's time


def train(out, steps=800, task="CartPole-v1", settings=None, **options):
    options = {"population": 4, "seed": 0, "progress": False, **options}
    options.setdefault("hyperparameters", FEW_UPDATES)
    return agilerl.train(
        "DQN", task, steps=steps, out=out, settings=SETTINGS | (settings or {}), **options
    )


def test_a_run_learns_and_its_champion_holds_its_score():
    run = agilerl.train("DQN", "CartPole-v1", steps=40_000, seed=0, target=150, progress=False)
    assert run.solved and run.steps < 40_000
    again = agilerl.evaluate(agilerl.load(run.out), "CartPole-v1", seed=1)
    assert again.mean > 150
    assert abs(again.mean - run.score) <= 3 * np.hypot(again.std, run.score_std) / 10
    assert run.out == Path("runs/dqn-cartpole-v1-1")


def test_the_folder_and_the_counts():
    envs = []

    def task():
        envs.append(Counter(7))
        return envs[-1]

    values = {"learn_step": 0.5, "batch_size": 8}
    run = train("run", 101, task, {"training.evo_steps": 10}, hyperparameters=values)
    assert sorted(path.name for path in run.out.iterdir() if path.name != ".lock") == [
        "best", "checkpoints", "config.yaml", "journal.jsonl", "report.html", "schedule.yaml",
    ]  # fmt: skip
    assert len(list((run.out / "checkpoints").iterdir())) == 2
    assert (run.steps, run.updates, run.generations, run.score) == (101, 202, 3, 7)
    assert run.steps + run.evaluation_steps == sum(env.steps_taken for env in envs)
    assert [row["steps"] for row in run.journal] == [40, 80, 101]


def test_the_journal_shows_hyperparameters_and_architectures_evolving():
    settings = {"tournament_selection.turnover": 1, "training.evo_steps": 25}
    history = train("run", 1000, settings=settings).journal
    kinds = {m["mutation"]["kind"] for row in history for m in row["members"] if m["mutation"]}
    assert kinds == {"rl_hp_mut", "arch_mut"}
    for earlier, later in zip(history, history[1:], strict=False):  # noqa: RUF007
        parents = {member["index"]: member for member in earlier["members"]}
        for member in later["members"]:
            for key, kind in (("hyperparameters", "rl_hp_mut"), ("architecture", "arch_mut")):
                mutated = (member["mutation"] or {}).get("kind") == kind
                assert (member[key] != parents[member["parent"]][key]) == mutated


def test_without_selection_the_members_start_spread_and_stay():
    first, *_, last = train("run", selection="none").journal
    assert len({member["hyperparameters"]["lr"] for member in first["members"]}) == 4
    for key in ("index", "hyperparameters", "architecture"):
        assert [m[key] for m in first["members"]] == [m[key] for m in last["members"]]


def test_a_population_of_one_is_ordinary_training():
    for row in train(
        "run", 90, settings={"training.evo_steps": 30}, population=1, hyperparameters={}
    ).journal:
        assert row["members"][0]["hyperparameters"] == dqn().hyperparameters()


def test_a_value_fixes_a_hyperparameter_and_a_range_searches_it():
    run = train("run", 1600, hyperparameters=FEW_UPDATES | {"lr": 0.002, "batch_size": (8, 16)})
    seen = [member["hyperparameters"] for row in run.journal for member in row["members"]]
    assert {values["lr"] for values in seen} == {0.002}
    assert set() < {values["batch_size"] for values in seen} <= set(range(8, 17))


def test_a_member_that_diverges_ranks_last_and_is_replaced():
    rates = {"lr": {"choices": [1e-3, 1e-3, 1e30]}}
    first, second = train("run", hyperparameters=FEW_UPDATES | rates).journal
    lost = {m["index"] for m in first["members"] if m["fitness"] is None}
    assert lost == {m["index"] for m in first["members"] if m["hyperparameters"]["lr"] > 1} != set()
    assert not lost & {member["parent"] for member in second["members"]}
    memory = saved_replay("run").state_dict()["columns"]
    assert all(column.isfinite().all() for column in memory.values())
    with pytest.raises(ValueError, match="every member diverged"):
        train("hopeless", hyperparameters=FEW_UPDATES | {"lr": 1e30})


class Scripted:
    """A population whose one member scores what it is told to."""

    def __init__(self, scores):
        self.members, self.scores, self.played = [dqn()], scores, 0

    def evaluate(self, agents, episodes, purpose, key):
        self.played += episodes
        return [np.resize(self.scores, episodes).tolist()]


@pytest.mark.parametrize(
    ("fitness", "scores", "wins", "solved", "played"),
    [
        (10, [999], False, False, 0),  # not worth a look
        (999, [10], False, False, 10),  # a lucky ranking
        (60, [60], True, False, 10),
        (999, [110], True, True, 30),
        (999, [1, 201], True, False, 100),  # above the target, but not beyond doubt
        (999, [np.nan], False, False, 10),
    ],
)
def test_a_champion_is_confirmed_on_fresh_episodes(fitness, scores, wins, solved, played):
    holder, population = Champion(dqn(), [50.0] * 10, 1), Scripted(scores)
    champion = challenge(holder, population, [fitness], target=100, generation=2)
    assert (champion is not holder, champion.meets(100), population.played) == (
        wins,
        solved,
        played,
    )


@pytest.mark.parametrize(("lead", "wins"), [(0.5, True), (-0.5, False)])
def test_a_close_challenge_is_decided_on_the_same_episodes(lead, wins):
    """The holder met easy episodes, with a mean of 10. On these it has 5."""

    class Common:
        members = [dqn(index=1)]  # noqa: RUF012

        def evaluate(self, agents, episodes, purpose, key):
            return [[score + lead * agents[0].index for score in [-5, 15] * 5]]

    holder = Champion(dqn(), [0.0, 20.0] * 5, 1)
    assert (challenge(holder, Common(), [20], None, 2) is not holder) == wins
    assert holder.mean == 7.5


def test_where_scores_drift_a_champion_cannot_rest_on_an_old_one():
    holder, population = Champion(dqn(), [999.0] * 10, 1), Scripted([60])
    population.drifting_scores = True
    assert challenge(holder, population, [50], None, 2) == Champion(holder.agent, [60] * 10, 1)
    assert challenge(holder, population, [70], None, 2).generation == 2


def test_members_at_the_target_play_off_for_the_challenge():
    class ByIndex:
        members = [dqn(index=index) for index in range(4)]  # noqa: RUF012

        def evaluate(self, agents, episodes, purpose, key):
            return [[100.0 * agent.index] * episodes for agent in agents]

    assert challenge(None, ByIndex(), [999, 150, 120, 50], 100, 1).agent.index == 2


@pytest.mark.parametrize(
    ("fitness", "confirmed", "wins", "solved"),
    [
        (0.4, None, False, False),
        (0.6, None, True, False),  # a tie goes to the one that has trained for longer
        (0.9, [1.0] * 5, True, True),  # five rows are all that there is
        (0.9, [1.0, 0.0] * 20, True, False),
    ],
)
def test_on_fixed_episodes_the_fittest_ever_is_champion(fitness, confirmed, wins, solved):
    def scored(value):
        agent = dqn()
        agent.fitness.append(value)
        return agent

    class Fixed:
        fixed_episodes, members = True, (scored(0.1), scored(fitness))

        def evaluate(self, agents, episodes, purpose, key):
            assert confirmed and purpose == "confirm"
            return [confirmed]

    holder = Champion(scored(0.6), [], 1)
    champion = challenge(holder, Fixed(), [0.1, fitness], target=0.8, generation=2)
    assert (champion is not holder, champion.meets(0.8)) == (wins, solved)
    assert champion.agent.fitness == [fitness if wins else 0.6]
    assert champion.agent not in Fixed.members


def test_the_final_score_comes_from_episodes_of_its_own():
    seeds = []

    class Logged(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train("run", task=lambda: Logged(50), settings={"training.score_episodes": 20})
    assert len(set(seeds[-20:]) - set(seeds[:-20])) == 20


@pytest.mark.parametrize(
    "engine", ["plain", pytest.param("stacked", marks=pytest.mark.slow), "compiled"]
)
def test_resuming_equals_running_straight(engine):
    options = {"engine": engine, "hyperparameters": {"learn_step": (2.7, 9), "batch_size": (8, 40)}}
    options["settings"] = {"training.evo_steps": 50, "replay_buffer.max_size": 350}
    straight = train("straight", 800, **options)
    train("halves", 400, **options)
    resumed = agilerl.resume("halves", steps=800, progress=False)
    assert_same_runs("straight", "halves")
    assert resumed.score == straight.score == agilerl.resume("halves", progress=False).score


def test_the_resolved_config_reruns_the_run():
    train("first", seed=None)
    agilerl.train("first/config.yaml", out="second", progress=False)
    assert_same_runs("first", "second")
    assert Path("first/config.yaml").read_text() == Path("second/config.yaml").read_text()


def arguments(out):
    """Long enough for an architecture mutation to follow each interruption."""
    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    options = f"--steps 5600 --population 4 --seed 3 --engine compiled --out {out}".split()
    return ["train", "DQN", "CartPole-v1", *options, *settings]


def launch(out):
    command = [sys.executable, "-m", "agilerl", *arguments(out)]
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment(), preexec_fn=listen
    )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed") / "run"
    main(arguments(out))
    return out


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(
    ("name", "generation", "code", "new_interpreter"),
    [
        pytest.param("SIGKILL", 0, -9, False, marks=pytest.mark.slow),
        pytest.param("SIGKILL", 5, -9, True, marks=pytest.mark.slow),
        pytest.param("SIGTERM", 3, 143, False, marks=pytest.mark.slow),
        ("SIGINT", 2, 130, False),
    ],
)
def test_a_killed_run_resumes_to_the_undisturbed_result(
    name, generation, code, new_interpreter, undisturbed
):
    process, journal = launch("killed"), RunFolder("killed").journal
    while len(journal.events()) <= generation and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(getattr(signal, name))
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == code
    assert name == "SIGKILL" or ("agilerl resume killed" in stderr and "Traceback" not in stderr)
    with journal.path.open("a") as file:
        file.write('{"event": "generation", "torn')
    if new_interpreter:
        python("-m", "agilerl", "resume", "killed")
    else:
        main(["resume", "killed"])
    assert_same_runs("killed", undisturbed)


def test_objects_are_passed_again():
    def objects():
        torch.manual_seed(0)
        return {
            "task": lambda: gymnasium.make("CartPole-v1"),
            "actor_network": nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)),
            "selection": TournamentSelection(2, True, 4),
        }

    straight = train("straight", **objects())
    train("halves", 400, **objects())
    for missing in objects():
        with pytest.raises(ValueError, match=f"as {missing}="):
            agilerl.resume("halves", **objects() | {missing: None})
    resumed = agilerl.resume("halves", steps=800, progress=False, **objects())
    assert_same(resumed.journal, straight.journal)


def test_an_environment_that_ignores_its_seed_restarts_its_episodes_and_says_so(caplog):
    def task():
        noise = np.random.default_rng()
        return gymnasium.wrappers.TransformObservation(
            Counter(33), lambda o: o + noise.random(), None
        )

    train("run", 400, task)
    assert agilerl.resume("run", steps=800, task=task, progress=False).steps == 800
    assert "does not repeat itself" in caplog.text


def test_training_leaves_global_state_alone():
    def state():
        handler = signal.getsignal(signal.SIGTERM)
        return [torch.get_rng_state(), np.random.get_state(), torch.get_num_threads(), handler]  # noqa: NPY002

    torch.set_num_threads(2)
    before = state()
    train("run")
    after = state()
    torch.set_num_threads(1)
    assert_same(after, before)


def test_a_folder_that_holds_a_run_is_refused_with_the_resume_command():
    train("my run", 400)
    with pytest.raises(ValueError, match=r"agilerl resume .my run"):
        train("my run")
    with pytest.raises(ValueError, match="already taken 400"):
        agilerl.resume("my run", steps=100)
    assert yaml.safe_load(Path("my run/config.yaml").read_text())["training"]["steps"] == 400


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(caplog):
    train("straight", 1200)
    shutil.copytree("straight", "damaged")
    older, newest = sorted(Path("damaged/checkpoints").glob("generation-*"))
    newest.write_bytes(newest.read_bytes()[:-9])
    agilerl.resume("damaged", progress=False)
    assert f"{newest.name} is damaged" in caplog.text
    assert_same_runs("straight", "damaged")

    for path in (older, newest):
        path.write_bytes(b"")
    journal = Path("damaged/journal.jsonl").read_bytes()
    with pytest.raises(ValueError, match="No checkpoint can be read"):
        agilerl.resume("damaged")
    assert Path("damaged/journal.jsonl").read_bytes() == journal


def test_damage_anywhere_in_a_file_is_noticed():
    agent = dqn(net_config={"latent_dim": 4, "head_config": {"hidden_size": []}})
    agent.save_checkpoint("agent")
    content = Path("agent").read_bytes()
    for position in np.random.default_rng(0).integers(len(content), size=150):
        flipped = bytearray(content)
        flipped[position] ^= 0x04
        Path("broken").write_bytes(flipped)
        with pytest.raises(ValueError, match="broken"):
            agilerl.load("broken")


def test_a_tensor_is_stored_once_in_a_file_with_the_usual_permissions():
    big = torch.arange(100_000.0)
    storage.save("file", "agent", {"a": big, "b": [big, big[:3]]})
    state = storage.read("file", "agent")
    assert state["a"] is state["b"][0] and state["b"][1].tolist() == [0, 1, 2]
    assert Path("file").stat().st_size < 401_000
    Path("plain").touch()
    assert sorted(path.name for path in Path().iterdir()) == ["file", "plain"]
    assert Path("file").stat().st_mode == Path("plain").stat().st_mode


def test_other_files_are_refused_by_name():
    torch.save({"weights": torch.zeros(1)}, "pickled.pt")
    safetensors.torch.save_file({}, "future", {"format": "3", "kind": "agent", "state": "{}"})
    storage.save("stranger", "agent", {"algo": "Theirs", "plugin": "their-plugin"})
    storage.save("whole", "checkpoint", {})
    causes = {
        "pickled.pt": "not an agilerl agent",
        "future": "newer agilerl",
        "stranger": "comes from their-plugin, which is not installed",
        "whole": "not a saved agent",
        "absent": "no saved agent",
    }
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            agilerl.load(path)


def test_the_journal_is_strict_json():
    train("run", 400, hyperparameters=FEW_UPDATES | {"lr": {"choices": [1e-3, 1e30]}})
    lines = Path("run/journal.jsonl").read_text().splitlines()
    events = [json.loads(line, parse_constant=pytest.fail)["event"] for line in lines]
    assert events == ["start", "generation", "result"]


@pytest.mark.parametrize("algorithm", ["dqn", "rainbow", "td3", "ppo"])
def test_a_run_stored_in_format_1_opens_and_goes_on(algorithm):
    shutil.copytree(Path(__file__).parent / "stored" / "format-1" / algorithm, "run")
    agent = agilerl.load("run")
    assert agent.action_space.contains(agent.act(np.zeros(agent.observation_space.shape)))
    before = RunFolder("run").journal.events()[1]
    run = agilerl.resume("run", steps=2 * before["steps"] * 2, progress=False)
    assert run.journal[0] == before
    assert run.generations == 4
