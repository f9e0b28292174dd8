"""Rewards in TRL's manner, several at once, coroutines and reward models."""

import asyncio
import json
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import transformers

import agilerl
import language
from agilerl.algorithms import GRPO
from agilerl.cli import main
from agilerl_llm import losses
from agilerl_llm.algorithms.rollout import RolloutRequest, collect_rollouts
from agilerl_llm.training.task import load_task
from chats import assistant, user
from support import assert_same

ROWS = [{"prompt": f"say {n}", "level": n, "tags": ["a"] * n} for n in range(12)]
REWARDS = """
def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]

async def level(completions, level):
    return [None if n % 2 else n for n in level]
"""


def play(reward, rows=ROWS[:4], group=3, **config):
    member = language.agent(GRPO, tokenizer=language.tokenizer(), max_output_tokens=30)
    data = load_task(rows, {"config": {"reward": reward, **config}}).evaluation_data(member, 0)
    rows = [row for row in data.test_rows for _ in range(group)]
    request = RolloutRequest(member.sampler(data.format), rows, range(len(rows)))
    data.rewards.step, data.rewards.max_steps = 7, 9
    return rows, collect_rollouts([request], data, member.ranks)[0]


def train(reward, task=ROWS, **options):
    values = {"max_output_tokens": 6, "group_size": 4, "batch_size": 8}
    options = {"steps": 4, "population": 1, "seed": 0, "hyperparameters": values} | options
    return agilerl.train(
        "GRPO", task, model=language.saved_model(), reward=reward, progress=False, **options
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_function_of_lists_gets_whole_groups_as_trl_gives_them(is_chat):
    calls, words = [], language.tokenizer()

    def reward(prompts, completions, completion_ids, trainer_state, **columns):
        calls.append(columns["level"])
        assert trainer_state.global_step == 7
        assert columns.keys() == {"level", "tags", "log_metric", "log_extra"}
        texts = words.batch_decode(completion_ids, skip_special_tokens=True)
        assert completions == ([[assistant(text)] for text in texts] if is_chat else texts)
        asked = [f"say {n}" for n in columns["level"]]
        assert prompts == ([[user(text)] for text in asked] if is_chat else asked)
        columns["tags"][0].append("changed")
        return torch.tensor(columns["level"]) * 100 + torch.tensor(list(map(len, completion_ids)))

    source = [row | {"prompt": [user(row["prompt"])]} for row in ROWS[:4]] if is_chat else ROWS[:4]
    rows, played = play(reward, source)
    for row, trajectory in zip(rows, played, strict=True):
        columns = row.values["every column"]
        assert trajectory.rewards == [100 * columns["level"] + len(trajectory.scored)]
        assert "changed" not in columns["tags"]
    assert len(calls) <= 2 and all(call.count(level) == 3 for call in calls for level in call)


def test_rewards_are_weighted_and_none_does_not_count():
    async def odd(completion, level):
        return 1.0 if level % 2 else None

    def high(completions, level):
        return [10.0 if n > 1 else float("nan") for n in level]

    rows, played = play([odd, high], group=1, reward_weights="2, -0.5")
    found = {row.values["question"]: t.judgement for row, t in zip(rows, played, strict=True)}
    assert [found[f"say {n}"].total for n in range(4)] == [None, 2, -5, -3]
    assert found["say 3"].parts == {"odd": 1, "high": 10}


def test_a_completion_that_no_reward_applies_to_teaches_nothing():
    unscored = torch.tensor([[False, True, False]])
    found = losses.group_advantages(torch.tensor([[1.0, 2.0, 3.0]]), True, unscored)
    assert found[0].tolist() == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-4)
    # If None were 0, the others would be favoured.
    run = train(lambda completions: [None if i % 4 == 0 else 0.1 for i in range(len(completions))])
    assert run.updates == 0 and run.journal[0]["members"][0]["metrics"]["unscored"] == 0.25


def test_each_reward_stands_apart_in_the_journal_the_score_and_the_report(capsys):
    Path("rewards.py").write_text(REWARDS)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    command = f"train GRPO rows.jsonl --model {language.saved_model()} --epochs 0.5 --held-out 4"
    command += " --reward rewards.py:length,rewards.py:level --reward-weights 1,0.5 --out run"
    main([*command.split(), "--set=max_output_tokens=4", "--seed=0", "--quiet"])
    run = agilerl.resume("run", epochs=1, progress=False)
    names = {name for row in run.journal for name in row["members"][0]["metrics"]}
    assert names >= {"rewards/length", "rewards/level"} and "length" in run.parts
    assert "rewards/level" in Path("run/report.html").read_text(encoding="utf-8")
    capsys.readouterr()
    main(["eval", "run", "--json"])
    assert json.loads(capsys.readouterr().out)["mean"] == run.score


def test_what_a_function_logs_reaches_the_journal():
    def reward(completions, log_metric, log_extra):
        log_metric("checked", 3)
        log_extra("why", ["no reason"] * len(completions))
        return list(map(len, completions))

    metrics = train(reward).journal[0]["members"][0]["metrics"]
    assert metrics["logged/checked"] == 3 and metrics["samples"][0]["notes"] == {
        "why": "'no reason'"
    }


def test_a_reward_of_the_wrong_length_stops_a_run_that_then_resumes_exactly():
    def good(completion_ids):
        return [sum(ids) % 7 for ids in completion_ids]

    def bad(completion_ids, trainer_state):
        return good(completion_ids)[trainer_state.global_step == 2 :]

    with pytest.raises(ValueError, match=r"bad returned \d rewards in place of a list of \d on"):
        train(bad, steps=10, out="run")
    resumed = agilerl.resume("run", task=ROWS, reward=good, progress=False)
    assert_same(resumed.best.state_dict(), train(good, steps=10).best.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda completions, solution: []}, "`solution`.*only level, tags"),
        ({"reward": lambda completion, solution: 0}, "`solution`.*only level, tags"),
        ({"reward": [len, len], "reward_weights": [1]}, "2 rewards, but 1 reward_weights"),
        ({"reward": "tiny"}, "reward model.*no weights for score"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        train(**options, out="run")
    assert not Path("run").exists()


def test_a_reward_model_scores_the_whole_conversation():
    config = transformers.AutoConfig.from_pretrained(language.saved_model("judge"), num_labels=1)
    judge, words = (
        transformers.AutoModelForSequenceClassification.from_config(config),
        language.tokenizer(),
    )
    judge.save_pretrained("judge")
    rows, played = play("judge", [{"prompt": [user(f"say {'a' * n}")]} for n in range(3)])
    for row, trajectory in zip(rows, played, strict=True):
        said = words.decode(trajectory.tokens[trajectory.scored], skip_special_tokens=True)
        ids = words.apply_chat_template(
            [*row.values["question"], assistant(said)], return_tensors="pt"
        )
        assert trajectory.rewards == pytest.approx([judge(**ids).logits.item()], abs=1e-4)


def test_coroutines_wait_side_by_side():
    barrier = asyncio.Barrier(12)

    async def reward(completion):
        await asyncio.wait_for(barrier.wait(), 60)
        return 1.0

    assert [trajectory.rewards for trajectory in play(reward)[1]] == [[1.0]] * 12


def test_generation_goes_on_while_a_slow_reward_waits():
    waiting, passed, calls = threading.Event(), threading.Event(), []

    def reward(completion):
        calls.append(completion)
        if len(calls) == 1:
            time.sleep(0.25)  # which shows that it waits
        elif len(calls) == 2:
            waiting.set()
            return float(passed.wait(60))
        return 1.0

    def note(module, arguments):
        if waiting.is_set() and isinstance(module, torch.nn.Embedding):
            passed.set()

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        played = play(reward, ROWS * 2, group=8)[1]  # more than are generated at once
    assert all(trajectory.rewards == [1.0] for trajectory in played)


@pytest.mark.skipif(not hasattr(signal, "alarm"), reason="needs timers that signal")
def test_a_slow_reward_that_times_itself_by_a_signal_keeps_the_main_thread(caplog):
    def reward(completion):
        time.sleep(0.15)
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0
        return 1 + signal.alarm(0)

    assert [t.rewards for t in play(reward, group=1)[1]] == [[1.0]] * 4
    assert "uses signals" in caplog.text


def test_without_overlap_everything_stays_in_the_main_thread():
    def reward(completion):
        time.sleep(0.15)
        return threading.current_thread() is threading.main_thread()

    assert [t.rewards for t in play(reward, group=1, overlap=False)[1]] == [[1.0]] * 4


@pytest.mark.parametrize(
    "reward",
    [
        lambda completion, level: level,
        lambda completion, answer, level: level,
        lambda completion, level, tags: level * len(tags),
        lambda completions, answer, question: question == "asked",
    ],
)
def test_a_parameter_with_a_column_s_name_gets_it(reward):
    rows, played = play(reward, [ROWS[1] | {"question": "asked", "answer": "b"}], group=1)
    assert played[0].rewards == [1] and rows[0].values["question"] == "asked"


def test_trainer_state_counts_batches_whatever_is_learned():
    seen = []

    def reward(completions, trainer_state):
        seen.append((trainer_state.global_step, trainer_state.max_steps))
        return [None if len(seen) == 1 and i == 0 else 0 for i in range(len(completions))]

    run = train(reward, steps=8, settings={"training.evo_steps": 8})
    assert list(dict.fromkeys(seen)) == [(step, 4) for step in range(5)]
    assert run.journal[0]["members"][0]["metrics"]["unscored"] == 1 / 32
