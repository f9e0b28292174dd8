"""Playing text environments: the tokens, the limits, the contract and the ways to train."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import agilerl
import language
from agilerl.algorithms import GRPO, LLMPPO, LLMREINFORCE, SFT
from agilerl.cli import main
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.llm_envs import MultiTurnGym
from agilerl.training.train_llm import finetune_llm_multiturn
from language import END, GUESS, Digits, GuessTheNumber, agent, games, shaken
from support import assert_same, assert_same_runs
from updates import logprobs

TOKENIZER = language.tokenizer()


def episodes(experiences):
    """Each one's tokens up to its last turn, and its mask."""
    pairs = zip(
        *([row for group in part for row in group] for part in experiences[:2]), strict=True
    )
    return [(ids[: (n := mask.nonzero().max() + 1) + 1], mask[:n]) for ids, mask in pairs]


def turns_of(ids, mask):
    scored = np.flatnonzero(mask) + 1
    return [
        ids[part].tolist() for part in np.split(scored, np.flatnonzero(np.diff(scored) > 1) + 1)
    ]


def train(algorithm="GRPO", task=Digits, **options):
    defaults = {"model": language.saved_model(), "steps": 16, "population": 2, "seed": 0}
    defaults["hyperparameters"] = {"max_output_tokens": 3, "group_size": 2, "lr": (5e-3, 3e-2)}
    few = {"training.evo_steps": 4, "training.eval_episodes": 4, "training.score_episodes": 4}
    return agilerl.train(algorithm, task, **defaults | options, settings=few, progress=False)


def test_an_episode_is_the_chat_with_each_turn_as_it_was_generated():
    heard = []

    class Listens(Digits):
        def reset(self, seed):
            self.seed, self.said = seed, []
            heard.append(self.said)
            return super().reset(seed)

        def step(self, action):
            self.said.append(action)
            return super().step(action)

    env, member = games(Listens), shaken(agent(GRPO, group_size=8, temperature=3))
    heard.clear()
    played, tagged = member.play(env), 0
    for (ids, mask), said, rewards in zip(
        episodes(played), heard, played[2].flatten(0, 1), strict=True
    ):
        turns = turns_of(ids, mask)
        assert [TOKENIZER.decode([t for t in turn if t > END]) for turn in turns] == said
        expected = TOKENIZER.decode(ids[:8]) + "\n<assistant>"
        for left, turn in zip(range(len(turns) - 1, -1, -1), turns, strict=True):
            expected += TOKENIZER.decode(turn)
            if left:
                expected += f"{'<end>' * (turn[-1] != END)}\n<user>{left} left<end>\n<assistant>"
        assert TOKENIZER.decode(ids) == expected
        shares = [language.digits(text, None, None) for text in said]
        assert rewards.tolist() == shares + [0] * (len(rewards) - len(shares))
        tagged += any("<" in text for text in said)
    assert tagged  # some turns had special tokens


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_what_was_sampled_has_the_trainers_probabilities(family):
    member = shaken(agent(GRPO, family, group_size=2, temperature=0.7))
    played = episodes(member.play(games()))
    drawn = member.state_dict()["sampled"]["logprobs"].values()
    with torch.no_grad():
        expected = [logprobs(member.actor, *episode, 0.7) for episode in played]
    assert_same(list(drawn), expected, atol=1e-4)


def test_episodes_go_through_the_model_together():
    def passes(size):
        member, count = agent(GRPO, min_output_tokens=6), []
        env = games(GuessTheNumber, max_turns=2, data_batch_size_per_gpu=size)
        with member.backbone.model.get_input_embeddings().register_forward_hook(
            lambda *_: count.append(1)
        ):
            member.play(env)
        return len(count)

    assert passes(1) == passes(8) == 2 * 6


class Endless:
    def reset(self):
        return "go", {}

    def step(self, action):
        return "on", 1, False, False, {}


@pytest.mark.parametrize(
    ("limits", "turns", "length"),
    [  # the prompt has 6 tokens, a turn 2, and 8 lie between two turns
        ({"max_turns": 3}, 3, 28),
        ({"max_context_length": 28}, 3, 28),
        ({"max_context_length": 27}, 3, 27),
        ({"max_context_length": 26}, 2, 18),
    ],
)
def test_an_episode_ends_at_a_limit(limits, turns, length):
    member = agent(LLMREINFORCE, max_output_tokens=2, min_output_tokens=2)
    ids, _, rewards = member.play(games(Endless, **limits))
    assert rewards.tolist() == [[[1] * turns]] * 4 and ids[0].shape == (1, length)


def test_a_truncated_episode_ends_and_gems_instructions_are_told():
    class Gem(Endless):
        def reset(self):
            return "go", {"prefix": "rules", "suffix": "say"}

        def step(self, action):
            return None, -1, False, True, {}

    ids, _, rewards = agent(LLMREINFORCE).play(games(Gem, chat=False))
    assert TOKENIZER.decode(ids[0][0]).startswith("rules\ngo\nsay")
    assert rewards.tolist() == [[[-1]]] * 4


def test_act_puts_a_conversation_as_it_was_played():
    member = shaken(agent(GRPO, max_output_tokens=3, tokenizer=TOKENIZER))
    env = games(Endless, max_turns=2)
    finetune_llm_multiturn([member], 2, Endless, max_steps=1, evaluation_rows=1, verbose=False)
    member.set_training_mode(False)
    member.max_output_tokens = 1
    first, second = turns_of(*episodes(member.play(env))[0])
    said = [{"role": "user", "content": "go"}, {"role": "assistant", "content": member.act("go")}]
    assert said[1]["content"] == TOKENIZER.decode(first)
    # A logged turn has its end token, which the next prompt would otherwise supply.
    assert member.act([*said, {"role": "user", "content": "on"}]) == TOKENIZER.decode(second)


def test_an_environment_that_reseeds_the_global_generators_changes_nothing():
    class Reseeds(Digits):
        def step(self, action):
            random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002
            return super().step(action)

    def outcome(factory):
        pop = GRPO.population(2, actor_network=language.model(), group_size=2, max_output_tokens=2)
        random.seed(5), np.random.seed(5), torch.manual_seed(5)  # noqa: NPY002
        pop = finetune_llm_multiturn(
            pop,
            3,
            factory,
            tokenizer=TOKENIZER,
            data_batch_size_per_gpu=2,
            max_steps=12,
            evo_steps=1,
            evaluation_rows=2,
            tournament=TournamentSelection(2, True, 2),
            mutation=Mutations(0, 0.5, 0, 0, 0, 0.5),
            verbose=False,
        )
        assert any(member.mut for member in pop) and len(pop[0].fitness) == 3
        drawn = random.random(), np.random.random(), torch.rand(1)  # noqa: NPY002
        return [member.state_dict() for member in pop], drawn

    assert_same(outcome(Reseeds), outcome(Digits))


@pytest.mark.parametrize("source", [random, random.Random(), np.random.default_rng()], ids=type)
def test_a_group_meets_one_episode_even_if_reset_takes_no_seed(source):
    class Draws(Endless):
        def __init__(self):
            self.rng = source

        def reset(self):
            return f"{self.rng.random():.6f}", {}

    ids = agent(GRPO, group_size=3).play(games(Draws, max_turns=1))[0]
    assert [len(group[:, :9].unique(dim=0)) for group in ids] == [1] * 4
    assert len(torch.cat([group[:, :9] for group in ids]).unique(dim=0)) == 4


def test_training_ranking_scoring_and_evaluating_use_other_seeds():
    seeds = []

    class Notes(Digits):
        def reset(self, seed):
            seeds.append(seed)
            return super().reset(seed)

    run = train(task=Notes, steps=8)
    agilerl.evaluate(run.best, Notes, episodes=4)
    parts = seeds[2:18], seeds[18:26], seeds[26:30], seeds[32:]  # each gym first tries two
    assert [len(set(part)) for part in parts] == [4] * 4 and len(set().union(*parts)) == 16


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("reset", "go", r"reset must return \(text, info\)"),
        ("reset", (3, {}), "must give text"),
        ("reset", (" ", {}), "first observation .* is empty"),
        ("step", ("on", 1, False, {}), "step must return .* in turn 1 with seed"),
        ("step", ("on", float("nan"), False, False, {}), "gave the reward nan"),
        ("step", ("on", "good", False, False, {}), "gave the reward 'good'"),
        ("step", KeyError("guess"), "step raised KeyError: 'guess' .at test_games.py"),
    ],
)
def test_an_environment_that_breaks_the_contract_is_named(method, result, cause):
    def broken(*_):
        if isinstance(result, Exception):
            raise result
        return result

    with pytest.raises(RuntimeError if isinstance(result, Exception) else ValueError, match=cause):
        agent(GRPO).play(games(type("Broken", (Endless,), {method: broken})))


def test_what_cannot_be_played_is_refused():
    shared = Endless()
    for make, cause in [
        (lambda: games(shared), "function or class"),
        (lambda: games(lambda: shared), "same environment twice"),
        (lambda: games(dict), r"reset\(\) and step"),
        (lambda: games(max_turns=0), "max_turns"),
        (lambda: games(env_config={"size": 3}), "factory raised TypeError"),
        (lambda: agent(GRPO).play(games(max_context_length=5)), "has 10 tokens"),
        (lambda: agent(GRPO).play(language.gym(SFT)), "ReasoningGym or a MultiTurnGym"),
        (lambda: train("SFT", hyperparameters={}), "learns from data"),
        (lambda: train(reward=language.digits), "reward has no meaning"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make()
    assert not Path("runs").exists()


def test_environments_are_reused_and_closed():
    made = []

    class Closes(Digits):
        def __init__(self):
            made.append(self)

        def close(self):
            self.closed = True

    train(task=Closes)
    assert len(made) == 8 and all(env.closed for env in made)


@pytest.mark.parametrize("algorithm", [GRPO, LLMPPO, LLMREINFORCE])
@pytest.mark.parametrize("several", [False, True], ids=["one turn", "several"])
def test_the_held_out_score_rises(algorithm, several):
    member = agent(algorithm, group_size=4, max_output_tokens=3, lr=2e-2)
    env = games() if several else language.gym(algorithm)
    before = member.test(env, 2)
    for _ in range(12):
        member.learn(member.play(env))
    assert member.test(env, 2) > before + 0.5


@pytest.mark.parametrize("name", ["LLMPPO", pytest.param("LLMREINFORCE", marks=pytest.mark.slow)])
def test_a_run_resumes_exactly(name):
    train(name, out="whole")
    train(name, out="parts", steps=8)
    agilerl.resume("parts", steps=16, task=Digits, progress=False)
    assert_same_runs("whole", "parts")


def test_the_command_line_plays_a_file(capsys):
    quick = "--population 2 --steps 4 --max-turns 2 --set max_output_tokens=1 --seed 0 --quiet"
    quick += " --set environment.config.high=3 --set training.score_episodes=4 --set lr_actor=0.01"
    game = f"{GUESS}:GuessTheNumber"
    main(["train", "LLMPPO", game, "--model", language.saved_model(), "--out=run", *quick.split()])
    main(["resume", "run", "--steps", "8", "--quiet"])
    main(["eval", "run", "--episodes", "5", "--json"])
    assert len(json.loads(capsys.readouterr().out.splitlines()[-1])["returns"]) == 5
    events = list(map(json.loads, Path("run/journal.jsonl").read_text().splitlines()))
    metrics = next(e for e in events if e["event"] == "generation")["members"][0]["metrics"]
    assert "from 1 to 3" in metrics["samples"][0]["prompt"] and metrics["turns"] == 2
    assert agilerl.load("run").lr == metrics["lr"] == 0.01


def test_a_template_wraps_only_the_first_observation():
    template = [{"role": "system", "content": "be"}, {"role": "user", "content": "{question}?"}]
    env = MultiTurnGym(Endless, TOKENIZER, 2, 1, conversation_template=template)
    text = TOKENIZER.decode(agent(LLMREINFORCE).play(env)[0][0][0])
    assert text.startswith("<system>be<end>\n<user>go?<end>\n") and "<user>on<end>" in text
