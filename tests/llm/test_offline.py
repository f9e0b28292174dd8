"""Logged dialogues, and what ILQL and BC_LM make of them."""

import csv
import json
from pathlib import Path

import pytest
import torch

import agilerl
import language
from agilerl.algorithms import BC_LM, ILQL
from agilerl.cli import main
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.llm_envs import DialogueGym
from agilerl.training.train_llm import finetune_llm_dialogue
from agilerl_llm import losses
from language import GUESS, GuessTheNumber, agent, gym, logged_games, shaken
from support import assert_same, assert_same_runs
from updates import assert_learns_as, logprobs

TOKENIZER = language.tokenizer()


def dialogue(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    return {
        "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    } | more


def batch_of(rows, **options):
    """All of them. Their order depends only on their number."""
    return DialogueGym(rows, None, TOKENIZER, 64, env=language.games(**options), **options).reset()


def shown(batch):
    """The first dialogue, with what is learned in capitals."""
    tokens = TOKENIZER.convert_ids_to_tokens(batch["input_ids"][0])
    learned = [False, *batch["action_mask"][0]]
    return "".join(t.upper() if own else t for t, own in zip(tokens, learned, strict=True))


def test_only_the_assistants_turns_are_learned():
    rows = [dialogue("a", "b", "c", "de", "bye", reward=2)]
    rows[0]["messages"].insert(0, {"role": "system", "content": "s"})
    assert shown(batch_of(rows)) == (
        "<system>s<end>\n<user>a<end>\n<assistant>B<END>\n<user>c<end>\n<assistant>DE<END>"
    )
    assert shown(batch_of(rows, chat=False)) == "s\naB<END>\ncDE<END>"


def test_a_reward_goes_to_the_latest_turn():
    row = dialogue("a", "b", "c", "d", "e", "f", "bye", reward=100)
    for message, reward in zip(row["messages"], [1, 2, 4, None, None, 8, 16], strict=True):
        message["reward"] = reward
    assert batch_of([row])["rewards"].tolist() == [[7, 0, 124]]


def test_a_long_log_gives_each_dialogue_its_own_turns_and_rewards():
    rows = [dialogue(*[str(i)] * (2 + i % 2 * 2), reward=i) for i in range(70)]
    rows.insert(5, {"messages": []})
    template = [{"role": "system", "content": "s"}, {"role": "user", "content": "{question}"}]
    env = DialogueGym(rows, [dialogue("a", "b")], TOKENIZER, 70, conversation_template=template)
    batch = env.reset()
    assert sorted(batch["rewards"].sum(1).tolist()) == list(range(70))
    parts = batch["input_ids"], batch["action_mask"], batch["rewards"]
    for ids, mask, rewards in zip(*parts, strict=True):
        i = int(rewards.sum())
        assert TOKENIZER.decode(ids[1:][mask]) == f"{i}<end>" * (1 + i % 2) and rewards[i % 2] == i


def test_a_log_as_people_save_it_is_the_same():
    rows = logged_games(6)
    with Path("log.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["Games in May"], [], ["Reward ", "MESSAGES"]])
        for row in rows:
            text = json.dumps(row["messages"]).replace('"user"', '"Human"').replace("role", "Role")
            writer.writerows([[row["reward"], text], []])
    assert_same(batch_of("log.csv"), batch_of(rows))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hello"}, "row 2.*list, or its JSON"),
        ({"messages": [{"text": "a"}]}, "`role` and `content`"),
        (dialogue("a", "b", reward="good"), "row 2.*reward 'good'"),
        (dialogue("a", "b", reward=float("inf")), "reward inf"),
    ],
)
def test_a_bad_dialogue_is_named(row, cause):
    with pytest.raises(ValueError, match=cause):
        batch_of([dialogue("a", "b", reward=1), row])


def test_dialogues_with_no_reply_or_too_many_tokens_are_dropped_with_a_notice(caplog):
    rows = [dialogue("a", "b"), dialogue("a"), dialogue("a", "b" * 30)]
    assert len(batch_of(rows, max_context_length=20)["input_ids"]) == 1
    assert "Dropped 2" in caplog.text


def test_ilql_needs_rewards_that_differ():
    with pytest.raises(ValueError, match="same return"):
        agent(ILQL).learn(batch_of([dialogue("a", reply, reward=0.1) for reply in "bcd"]))


def test_the_expectile_loss():
    assert losses.expectile(torch.tensor([2.0, -1]), 0.75).tolist() == [3, 0.25]


def test_bc_lm_follows_the_formula():
    member, batch = shaken(agent(BC_LM)), gym(BC_LM).reset()

    def loss_of(model, _):
        pairs = zip(batch["input_ids"], batch["action_mask"], strict=True)
        return -torch.cat([logprobs(model, *pair) for pair in pairs]).mean()

    assert_learns_as(member, batch, [None], loss_of)


def test_ilql_finds_the_values_of_a_small_tree():
    """After `a`, `x` earns 4 and `y` 0, so V is 4 tau = 3.6. That beats the sure 3 after `b`, which
    the mean of 2 would not. The log has more of `b` and of `y` than of the best way.
    """
    ways = [("a", "x", 4), ("a", "y", 0), ("b", "y", 3), ("b", "y", 3), ("b", "y", 3)]
    batch = batch_of([dialogue("go", one, "on", two, reward=r) for one, two, r in ways])
    options = {"tau": 0.9, "lr_critic": 5e-3, "alpha": 0.3, "cql_weight": 0, "update_epochs": 300}
    member = agent(ILQL, tokenizer=TOKENIZER, max_output_tokens=1, schedule_steps=300, **options)
    member.learn(batch)

    @torch.no_grad()
    def values(text, choices):
        tokens = TOKENIZER(text, return_tensors="pt").input_ids
        features = member.actor(tokens, output_hidden_states=True).hidden_states[-1][:, -1]
        q = member.logit_bias()(features)[0, TOKENIZER.convert_tokens_to_ids(list(choices))]
        return (q / member.beta * batch["return_std"] + batch["return_mean"]).tolist()

    first = "<user>go<end>\n<assistant>"
    assert values(first, "ab") == pytest.approx([3.6, 3], abs=0.15)
    assert values(f"{first}a<end>\n<user>on<end>\n<assistant>", "xy") == pytest.approx(
        [4, 0], abs=0.15
    )
    for member.share_prompts in (True, False):
        for member.beta, expected in ((0, "b"), (2, "a")):
            assert member.act("go") == expected


def test_ilql_evolves_in_a_loop_and_a_clone_is_its_own():
    pop = [agent(ILQL, index=i, seed=i) for i in range(2)]
    pop = finetune_llm_dialogue(
        pop,
        gym(ILQL),
        evo_steps=2,
        tournament=TournamentSelection(2, True, 2),
        mutation=Mutations(0, 0.5, 0, 0, 0, 0.5, rand_seed=0),
        verbose=False,
    )
    assert [len(member.fitness) for member in pop] == [3, 3] and pop[1].mut
    before, twin, batch = pop[0].clone().state_dict(), pop[0].clone(), gym(ILQL).reset()
    metrics = twin.learn(batch)
    for part in ("adapter", "critic", "targets"):
        assert_same(pop[0].state_dict()[part], before[part])
    assert pop[0].learn(batch) == metrics


def test_a_run_on_a_log_is_scored_in_the_game_and_resumes(capsys):
    Path("log.jsonl").write_text("\n".join(map(json.dumps, logged_games(20))))
    start = ["train", "ILQL", f"{GUESS}:GuessTheNumber", "--model", language.saved_model()]
    start += ["--dataset=log.jsonl", "--max-turns=3", "--population=2", "--seed=0", "--quiet"]
    few = ("max_output_tokens=1", "training.evo_steps=8", "training.score_episodes=4")
    start += [f"--set={setting}" for setting in (*few, "training.eval_episodes=4")]
    main([*start, "--steps=32", "--out=whole"])
    main([*start, "--steps=16", "--out=parts"])
    main(["resume", "parts", "--steps=32", "--quiet"])
    assert_same_runs("whole", "parts")
    best = agilerl.load("whole")
    returns = agilerl.evaluate(best, GuessTheNumber, episodes=5, max_turns=3).returns
    assert len(returns) == 5 and set(returns) <= {0, 1}
    with pytest.raises(SystemExit):
        main(["export", "whole", "--merged", "merged"])
    assert "value heads" in capsys.readouterr().err
