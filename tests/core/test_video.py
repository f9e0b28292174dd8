"""Videos of evaluation, decoded again."""

import json
import sys
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest

import agilerl
from agilerl.algorithms import DQN, PPO
from agilerl.cli import main
from agilerl.errors import RunError
from agilerl.plugin_api import UsageError
from support import ROOT, SMALL_RUN, Counter, environment, python

slow = pytest.mark.slow


class Lamp(Counter):
    """Its episodes have random lengths and rewards. Red shows the time, and green the length."""

    def __init__(self, render_mode=None, fps=12.5):
        super().__init__()
        self.render_mode, self.metadata = render_mode, {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.integers(3, 12))
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1 + self.np_random.random() / 100, *rest

    def render(self):
        self.np_random.random()
        colour = 20 * self.time, 20 * self.length, 100
        return np.full((21, 33, 3), colour, np.uint8) if self.render_mode else None


def agent_for(env, kind=DQN):
    return kind(env.observation_space, env.action_space, seed=0)


def watch(path):
    """The frames, and the seconds at which each appears."""
    with av.open(str(Path(path).absolute())) as container:
        frames = [(f.to_ndarray(format="rgb24"), f.time) for f in container.decode(video=0)]
    return tuple(map(np.array, zip(*frames, strict=True)))


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.gif", "new/b:c.MKV", "a.mov"])
def test_the_first_episode_is_filmed_and_the_scores_stay(name):
    agent = agent_for(Lamp)
    result = agilerl.evaluate(agent, Lamp, episodes=40, video=name)
    assert result == agilerl.evaluate(agent, Lamp, episodes=40)
    assert [path for path in Path().rglob("*") if path.name != "new"] == [Path(name)]
    (frames, times), length = watch(name), int(result.returns[0])
    assert frames.shape == (length + 1, *((21, 33) if name == "a.gif" else (22, 34)), 3)
    shown = [(20 * time, 20 * length, 100) for time in range(length + 1)]
    np.testing.assert_allclose(frames.mean((1, 2)), shown, atol=5)
    np.testing.assert_allclose(times, np.arange(length + 1) / 12.5, atol=1e-3)


def test_the_command_films_a_runs_own_task(capsys):
    wrappers = [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 7}}]
    settings = SMALL_RUN | {"environment.wrappers": wrappers}
    options = {"steps": 40, "population": 1, "seed": 0, "progress": False}
    agilerl.train("DQN", "CartPole-v1", out="run", settings=settings, **options)
    main(["eval", "run", "--episodes=3", "--json", "--video", "pole.mp4"])
    assert json.loads(capsys.readouterr().out)["returns"] == [7, 7, 7]
    frames, times = watch("pole.mp4")
    assert frames.shape == (8, 400, 600, 3) and times[1] == pytest.approx(1 / 50)
    assert (frames[0] != frames[-1]).any() and frames.min() < 50 < 200 < frames.mean()


@pytest.mark.parametrize("task", [lambda: Lamp("rgb_array"), Lamp("rgb_array")])
def test_a_task_may_set_the_mode_itself_and_is_left_as_it_was(task):
    result = agilerl.evaluate(agent_for(Lamp), task, episodes=3, max_steps=2, video="a.mp4")
    assert len(result.returns) == len(watch("a.mp4")[0]) == 3
    assert not {"reset", "step"} & vars(task).keys()


class Eager(Lamp):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}


def test_a_step_within_reset_is_no_frame():
    result = agilerl.evaluate(agent_for(Lamp), Eager, episodes=1, video="a.gif")
    times = np.arange(1, int(result.returns[0]) + 2)
    np.testing.assert_allclose(watch("a.gif")[0][:, 0, 0, 0], 20 * times, atol=5)


@slow
def test_a_bandit_in_an_environment_is_filmed():
    agent = agilerl.train("NeuralUCB", Lamp, steps=10, population=1, progress=False).best
    result = agilerl.evaluate(agent, Lamp, episodes=2, video="a.mp4")
    assert result == agilerl.evaluate(agent, Lamp, episodes=2)
    frames, _ = watch("a.mp4")
    assert len(frames) == round(frames[..., 1].mean() / 20) + 1


def test_a_fast_gif_keeps_its_duration():
    result = agilerl.evaluate(agent_for(Lamp), Lamp("rgb_array", 100), episodes=1, video="a.gif")
    frames, times = watch("a.gif")
    steps = np.arange(0, int(result.returns[0]) + 1, 2)
    np.testing.assert_allclose(frames[:, 0, 0, 0], 20 * steps, atol=5)
    np.testing.assert_allclose(times, steps / 100)


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".gif"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 4, 4)])
def test_pictures_may_be_grey_or_transparent_and_change_size(shape, suffix):
    env = Lamp()
    env.render = lambda: np.full((shape[0] + env.time, *shape[1:]), 200)
    result = agilerl.evaluate(agent_for(Lamp), env, episodes=1, video=f"a{suffix}")
    frames, _ = watch(f"a{suffix}")
    assert len(frames) == int(result.returns[0]) + 1
    np.testing.assert_allclose(frames, 200, atol=5)


def test_a_team_is_filmed():
    from agilerl.algorithms import IPPO

    task = "mpe2.simple_spread_v4"
    env = pytest.importorskip(task).parallel_env()
    ids = env.possible_agents
    team = IPPO(*([*map(of, ids)] for of in (env.observation_space, env.action_space)), ids)
    result = agilerl.evaluate(team, task, episodes=2, max_steps=4, video="team.mp4")
    assert result == agilerl.evaluate(team, task, episodes=2, max_steps=4)
    frames, _ = watch("team.mp4")
    assert len(frames) == 5 and (frames[0] != frames[-1]).any()


@slow
def test_a_game_is_filmed_move_by_move():
    import pettingzoo

    game = pettingzoo.make("aec", task := "classic/connect_four-v3")
    agent = DQN(game.observation_space("player_0"), game.action_space("player_0"), seed=0)
    result = agilerl.evaluate(agent, task, episodes=4, video="game.mp4")
    assert result == agilerl.evaluate(agent, task, episodes=4)
    frames = watch("game.mp4")[0].astype(np.int16)
    changed = (np.abs(np.diff(frames, axis=0)) > 60).any(-1).mean((1, 2))
    assert 7 <= len(changed) <= 42 and ((changed > 0.005) & (changed < 0.03)).all()  # one disc


@slow
@pytest.mark.parametrize("task", ["LunarLander-v3", "Pendulum-v1", "FrozenLake-v1", "ALE/Pong-v5"])
def test_other_tasks_score_the_same(task):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    agent, options = agent_for(gymnasium.make(task), PPO), {"episodes": 2, "max_steps": 90}
    result = agilerl.evaluate(agent, task, **options, video="a.webm")
    assert result == agilerl.evaluate(agent, task, **options)
    assert watch("a.webm")[0].std() > 10


@slow
def test_a_run_on_envpool_is_filmed_there(capsys):
    settings = SMALL_RUN | {"environment.vectorization": "envpool"}
    options = {"steps": 40, "population": 1, "seed": 0, "progress": False}
    agilerl.train("DQN", "CartPole-v1", out="run", settings=settings, **options)
    for more in ([], ["--video=a.mp4"]):
        main(["eval", "run", "--episodes=20", "--json", *more])
    plain, filmed = map(json.loads, capsys.readouterr().out.splitlines())
    frames, _ = watch("a.mp4")
    assert plain == filmed and len(frames) == plain["returns"][0] + 1
    assert (frames[0] != frames[-1]).any()


@slow
def test_a_fresh_process_needs_no_display():
    agent_for(gymnasium.make("CartPole-v1")).save_checkpoint("agent.pt")
    bare = environment(*ROOT.glob("packages/*/src"))
    bare = {k: v for k, v in bare.items() if not k.startswith(("SDL", "DISPLAY", "WAYLAND", "XDG"))}
    words = "eval agent.pt --task CartPole-v1 --episodes 1 --json --video a.mp4"
    done = python("-m", "agilerl", *words.split(), env=bare)
    assert len(watch("a.mp4")[0]) == json.loads(done.stdout)["mean"] + 1
    assert "error" not in done.stderr.lower()


@pytest.mark.parametrize(
    ("mode", "path", "words"),
    [
        (None, "a.mp4", "cannot render.*gave NoneType.*render_mode"),
        ("human", "a.mp4", "has render_mode='human'"),
        ("rgb_array", "a.txt", r"must end in one of \.gif"),
        ("rgb_array", "file/a.mp4", "Cannot write file/a.mp4"),
        ("rgb_array", "folder.mp4", "is a folder"),
        ("rgb_array", True, "takes the path"),
    ],
)
def test_mistakes_are_found_before_any_step(mode, path, words):
    env = Lamp(mode)
    Path("file").touch()
    Path("folder.mp4").mkdir()
    with pytest.raises(UsageError, match=words):
        agilerl.evaluate(agent_for(Lamp), env, video=path)
    assert env.steps_taken == 0 and len(list(Path().iterdir())) == 2


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Counter, r"cannot render \(NotImplementedError\)"),
        (lambda: gymnasium.make("CartPole-v1"), "must take that keyword, or set it"),
        (gymnasium.vector.SyncVectorEnv([Lamp]), "not a vector"),
        ("CartPole-v9", "Unknown task"),
    ],
)
def test_tasks_that_cannot_be_filmed(task, words):
    like = gymnasium.make("CartPole-v1") if "keyword" in words else Counter
    with pytest.raises(UsageError, match=words):
        agilerl.evaluate(agent_for(like), task, video="a.mp4")


def test_a_table_has_no_pictures():
    stored = ROOT / "tests/bandits/stored/format-1"
    with pytest.raises(UsageError, match="no pictures"):
        agilerl.evaluate(agilerl.load(stored / "run"), stored / "table.csv", video="a.mp4")


@slow
def test_a_language_model_is_neither_filmed_nor_written_as_onnx():
    import transformers

    import language

    stored = ROOT / "tests/llm/stored/format-1"
    model = transformers.AutoModelForCausalLM.from_pretrained(stored / "model")
    agent = agilerl.load(stored / "grpo", model=model, tokenizer=language.tokenizer())
    with pytest.raises(UsageError, match="no pictures"):
        agilerl.evaluate(agent, [{"prompt": "1+2=?"}], reward=language.digits, video="a.mp4")
    with pytest.raises(UsageError, match="for a language model, --merged"):
        agilerl.export(agent, onnx="a.onnx")


def test_a_failure_midway_keeps_the_old_file():
    env = Lamp()
    env.render = lambda: np.zeros((4, 4, 3), np.uint8) if env.time < 2 else None
    Path("a.mp4").write_text("old")
    with pytest.raises(RunError, match="Rendering failed at step 2"):
        agilerl.evaluate(agent_for(Lamp), env, video="a.mp4")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"agilerl\[video\]"):
        agilerl.evaluate(agent_for(Lamp), Lamp, video="a.mp4")
