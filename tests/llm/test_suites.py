"""GEM's and OpenEnv's own classes. `nox -s environments` installs them."""

import contextlib
import socket
import threading
import time

import pytest

import agilerl
import language
from agilerl_llm.data.suites import as_text_env


def train(task, **options):
    few = {"training.eval_episodes": 2, "training.score_episodes": 2} | options.pop("settings", {})
    options |= {"model": language.saved_model(), "steps": 2, "population": 1, "seed": 0}
    values = {"max_output_tokens": 3, "group_size": 4}
    return agilerl.train(
        "GRPO", task, hyperparameters=values, settings=few, progress=False, **options
    )


@pytest.mark.parametrize("task", ["game:GuessTheNumber-v0-easy", "gem:rg:letter_counting"])
def test_gem_s_environments_train_by_their_id(task):
    pytest.importorskip("gem")
    run = train(task)
    prompt = run.journal[0]["members"][0]["metrics"]["samples"][0]["prompt"]
    assert ("boxed" in prompt and "Enter your next guess" in prompt) or "rg:" in task
    assert agilerl.resume(run.out, steps=3, progress=False).steps == 3


@pytest.fixture
def echo():
    server = pytest.importorskip("openenv.core.env_server")

    class Say(server.Action):
        message: str

    class Heard(server.Observation):
        text: str

    class Echo(server.Environment[Say, Heard, server.State]):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = server.State()

        def reset(self, seed=None, **_):
            self.turns = 0
            return Heard(text=f"game {seed % 10}")

        def step(self, action, **_):
            self.turns += 1
            return Heard(text="more", reward=len(action.message), done=self.turns == 2)

    return Echo, Say, Heard


@contextlib.contextmanager
def serving(*kinds):
    import uvicorn
    from openenv.core.env_server import create_fastapi_app

    with socket.create_server(("127.0.0.1", 0)) as listening:
        app = create_fastapi_app(*kinds, max_concurrent_envs=2)
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        while not server.started and thread.is_alive():
            time.sleep(0.05)
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def test_an_openenv_environment_is_the_same_in_the_process_and_from_its_server(echo):
    own = train(echo[0], instances=2)
    with serving(*echo) as address:
        served = train(address, instances=2)
    assert served.score == own.score > 0
    assert served.journal[0]["members"][0]["metrics"] == own.journal[0]["members"][0]["metrics"]


def test_an_action_of_several_fields_is_json_and_a_bad_one_costs_a_turn(echo):
    from openenv.core import GenericEnvClient, env_server

    class Move(env_server.Action):
        row: int
        column: int

    class Board(env_server.Environment[Move, echo[2], env_server.State]):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state, reset = env_server.State(), echo[0].reset

        def step(self, action, **_):
            return echo[2](text="won", reward=action.row * action.column, done=True)

    with serving(Board, Move, echo[2]) as address:
        for env in map(as_text_env, (Board(), GenericEnvClient(address))):
            text, info = env.reset(3)
            assert text == "game 3" and '"column"' in info["suffix"]
            for bad in ("no", '{"row": 1}', '{"row": "a", "column": 1}'):
                assert env.step(bad)[1:3] == (0, False)
            assert env.step('I take {"row": 2, "column": 3}.')[:3] == ("won", 6, True)
            env.close()
