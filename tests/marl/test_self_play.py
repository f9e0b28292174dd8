"""Self-play on small games whose right play is known."""

import functools
import json
import math
import runpy

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe

import agilerl
from agilerl.algorithms import DQN
from agilerl.cli import main
from agilerl.self_play import SelfPlay, random_player
from agilerl_marl.self_play.game import Game
from agilerl_marl.self_play.league import League, SelfPlayEnv
from agilerl_marl.self_play.population import Result, rate
from support import ROOT, assert_same_runs, dqn
from teams import Nim

BRIEF = {"training.score_episodes": 3, "training.eval_episodes": 1, "environment.num_envs": 4}


class Undying(Nim):
    def _was_dead_step(self, action):
        return None


def timid(observation, mask, rng):
    return 1


def perfect(observation, mask, rng):
    return observation % 4 or None


def train(algorithm="DQN", task=None, **options):
    settings = BRIEF | options.pop("settings", {})
    options = {"population": 2, "seed": 0, "engine": "plain", "progress": False, **options}
    return agilerl.train(algorithm, task or SelfPlay(Nim), settings=settings, **options)


def versus(game, seat):
    """Against a player who always takes one stick."""
    league = League(SelfPlay(Nim, curriculum=[timid]))
    league.sample_opponent = lambda rng: lambda observation, mask: 1
    env = SelfPlayEnv(Game(game), league)
    seed = next(s for s in range(20) if env.reset(seed=s)[0] == game.sticks - seat)
    return env, env.reset(seed=seed)[1]


def test_a_step_spans_the_reply_and_pays_for_both_moves():
    env, _ = versus(Nim(), seat=0)
    assert env.step(3)[:4] == (3, 0, False, False)
    observation, reward, *_, info = env.step(1)
    assert (observation, reward, info["action_mask"].tolist()) == (1, 0, [True, False, False])
    assert env.step(1)[1:4] == (1, True, False)
    env, _ = versus(Nim(), seat=1)
    assert [env.step(take)[1:3] for take in (3, 1)] == [(0, False), (-1, True)]


def test_a_game_that_is_cut_short_ends_on_the_learners_own_view():
    env, _ = versus(Nim(longest=2), seat=0)
    assert env.step(2)[:4] == (4, 0, False, True)


def test_a_rating_is_the_maximum_likelihood_one_with_one_draw_added():
    """7 wins in 9 and a draw are 7.5 points of 10: odds of 3 to 1."""
    results = [Result(i, 0, 1, float(i < 7)) for i in range(9)]
    (by_round,) = rate(results, 1, [100.0])
    assert by_round.mean() == pytest.approx(100 + 400 * math.log10(3))
    # A point is worth 1 / (10 * 0.75 * 0.25) of log-odds, shared between 9 rounds.
    assert by_round[0] - by_round[-1] == pytest.approx(9 / 1.875 * 400 / math.log(10))


def test_ratings_recover_true_strengths_through_each_other():
    rng, truth = np.random.default_rng(0), [600, 300, 0]
    results = [
        Result(i, a, a + 1, float(rng.random() < 1 / (1 + 10 ** ((truth[a + 1] - truth[a]) / 400))))
        for i in range(2000)
        for a in (0, 1)
    ]
    assert rate(results, 2, [0.0]).mean(1) == pytest.approx(truth[:2], abs=35)
    assert np.isfinite(rate([Result(0, 0, 1, 1.0)] * 1000, 1, [0.0])).all()


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("DQN", {"learn_step": 4, "n_step": 1, "eps_hold": 1}),
        pytest.param("PPO", {"learn_step": 128}, marks=pytest.mark.slow),
    ],
)
def test_self_play_alone_finds_perfect_play(algorithm, options):
    settings = {"training.evo_steps": 400, "training.eval_episodes": 3}
    task = SelfPlay(Nim, opponent=perfect, opening=1)
    run = train(algorithm, task, steps=2400, hyperparameters=options, settings=settings)
    assert [run.best.act(left, np.arange(1, 4) <= left) for left in (7, 3, 2)] == [3, 3, 2]
    # The first seat wins by force.
    result = agilerl.evaluate(agilerl.load(run.out), task, episodes=6)
    assert result.returns == [1, -1] * 3
    assert result.parts == {"wins": 0.5, "draws": 0, "losses": 0.5}
    assert run.measure == "an Elo rating" and "wins against past champions" in run.parts


def test_a_lesson_is_passed_only_at_its_mark():
    seen = []

    def watched(observation, mask, rng):
        seen.append(observation)

    task = SelfPlay(Nim, curriculum=[timid, perfect, watched], promote_at=[0, 1, 0])
    run = train(task=task, steps=120, settings={"training.evo_steps": 20})
    assert [row["members"][0]["metrics"]["lessons_passed"] for row in run.journal] == [0, 1, 1]
    assert not seen and "wins against perfect" in run.parts


def test_past_champions_are_kept_spread_over_time():
    league, agent = League(SelfPlay(Nim)), DQN(spaces.Discrete(2), spaces.Discrete(2))
    for generation in range(1, 41):
        league.add_champion(agent, 0, generation)
    kept = [rival.generation for rival in league.champions]
    assert (len(kept), kept[0], kept[-1]) == (12, 1, 40) and max(np.diff(kept)) <= 8
    assert league.references()[1:][-1].generation == 40


@pytest.mark.parametrize(("algorithm", "options"), [("DQN", {}), ("PPO", {"recurrent": True})])
def test_a_run_resumes_exactly_in_the_middle_of_games(algorithm, options, caplog):
    task = SelfPlay(lambda: Nim(sticks=12), curriculum=[timid], promote_at=0)
    options = {"hyperparameters": {"batch_size": 4, **options}}
    options["settings"] = {"training.evo_steps": 3, "training.eval_steps": 3}
    train(algorithm, task, steps=18, out="straight", **options)
    train(algorithm, task, steps=12, out="stopped", **options)
    agilerl.resume("stopped", steps=18, task=task, progress=False)
    assert_same_runs("straight", "stopped")
    assert "start again" not in caplog.text


def test_the_command_line_takes_a_game_by_name_and_the_champion_reads_its_own_mask(capsys):
    brief = [f"--set={key}={value}" for key, value in (BRIEF | {"training.evo_steps": 20}).items()]
    main(
        [
            "train",
            "DQN",
            "classic/tictactoe-v3",
            "--steps=40",
            "--population=2",
            *brief,
            "--out=run",
        ]
    )
    assert "as an Elo rating" in capsys.readouterr().out
    main(["eval", "run", "--episodes=4", "--json"])
    assert sum(json.loads(capsys.readouterr().out)["parts"].values()) == 1
    agent, env = agilerl.load("run"), tictactoe()
    env.reset()
    while not any(env.terminations.values()):
        observation = env.observe(env.agent_selection)
        move = agent.act(observation)
        assert observation["action_mask"][move]
        env.step(move)
    assert (
        len(agilerl.evaluate(agent, SelfPlay(tictactoe, opponent=agent), episodes=2).returns) == 2
    )


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        (lambda: "mpe2.simple_spread_v4", {}, "two players with equal spaces"),
        (lambda: "classic/conect_four-v3", {}, "no PettingZoo task"),
        (lambda: "selfplay:absent:game", {}, "Cannot import"),
        (lambda: lambda: Nim(), {}, r"SelfPlay\(task\)"),
        (lambda: SelfPlay(Nim, curriculum=["easy"]), {}, "list of functions"),
        (lambda: SelfPlay(Nim, promote_at=80), {}, "at most 1"),
        (lambda: SelfPlay(Nim, curriculum=[timid], promote_at=[1, 1]), {}, "2 shares for 1"),
        (lambda: SelfPlay(Nim, curriculum=[lambda *_: 4]), {}, "chose 4"),
        (lambda: Nim, {"settings": {"environment.vectorization": "subprocess"}}, "this process"),
        (lambda: SelfPlay(Nim, curriculum=[timid, lambda obs: 1]), {}, "must take"),
        (lambda: SelfPlay(Nim, opponent=dqn()), {}, "The opponent was built for"),
        (lambda: SelfPlay(lambda env=Nim(): env), {}, "again and again"),  # noqa: B008
        (lambda: Undying, {}, "_was_dead_step"),
        (lambda: Nim, {"dataset": "games.npz"}, "no dataset"),
    ],
)
def test_mistakes_are_named(task, options, cause):
    with pytest.raises(ValueError, match=cause):
        train(task=task(), steps=20, **options)


@pytest.mark.parametrize(
    ("game", "notice"), [({"sticks": 2}, "opening=0"), ({"longest": 2}, "equal")]
)
def test_ratings_that_mean_nothing_get_a_notice(game, notice, caplog):
    train(task=SelfPlay(lambda: Nim(**game), opening=2 * ("sticks" in game)), steps=2)
    assert notice in caplog.text


def test_two_agents_meet_in_varied_games_and_from_both_seats():
    agent = DQN(Nim().observation_space("left"), Nim().action_space("left"), seed=0)
    returns = agilerl.evaluate(agent, SelfPlay(Nim, opponent=agent), episodes=20).returns
    assert set(returns[::2]) == {1, -1} and returns[::2] == [-r for r in returns[1::2]]


def test_a_move_that_has_become_illegal_ends_a_replayed_game():
    env, _ = versus(Nim(sticks=2), seat=0)
    env._league.resuming = True
    assert env.step(3)[1:3] == (0, True)


def test_act_takes_only_a_plain_mask_from_the_observation():
    agent = DQN(spaces.Dict(action_mask=spaces.Box(-1e9, 1, (3,))), spaces.Discrete(3), seed=0)
    assert [agent.act({"action_mask": mask}) for mask in np.eye(3)] == [0, 1, 2]
    additive = {"action_mask": np.array([0, 0, -1e9])}
    assert agent.act(additive) == agent.act(additive, np.ones(3))


def test_a_team_too_needs_a_new_environment_each_time():
    env = Nim()
    with pytest.raises(ValueError, match="again and again"):
        train("IPPO", lambda: env, steps=2)


def test_the_examples_blocker_wins_first_and_else_blocks():
    example = runpy.run_path(str(ROOT / "examples/marl/connect_four.py"))
    game, rng = Game(example["QuickGame"]()), np.random.default_rng(0)

    def after(*columns):
        game.start(0)
        for column in columns:
            game.move(column)
        return example["blocker"](*game.view(), rng)

    assert len(example["LINES"]) == 69
    assert after(0, 6, 1, 6, 2) == 3
    assert after(0, 6, 1, 6, 2, 6) == 3  # rather than block column 6
    assert after(0, 1, 2, 0, 6, 1, 6, 2) is None  # the gap in the second row is not yet playable
    real = Game(pettingzoo.make("aec", example["GAME"]))
    for seed in range(20):
        players = [functools.partial(random_player, rng=rng)] * 2
        assert (game.play(players, seed), game.moves) == (real.play(players, seed), real.moves)
