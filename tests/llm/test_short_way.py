import json
import math
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import yaml

import agilerl
import language
from agilerl.algorithms import GRPO, SFT
from agilerl.cli import main
from agilerl.runs.folder import RunFolder
from language import digits, rows
from support import assert_same, python

REWARDS = """
from pathlib import Path

Path("imported").touch()

def digits(completion, answer, question):
    return sum(map(str.isdigit, completion)) / max(1, len(completion))

def short(question):
    return 0

def broken(completion, answer, question):
    return {}[answer]
"""
MANIFEST = """
algorithm: {name: GRPO, group_size: 2, max_output_tokens: 3, lr: 1e-2}
environment:
  name: data.jsonl
  config:
    reward: rewards.py:digits
    held_out: 0.25
    columns: {question: chosen}
    template:
      - {role: system, content: Add Up}
      - {role: user, content: "{question}"}
network: {model: tiny, r: 2, target_modules: [q_proj]}
training: {max_steps: 4, evo_steps: 2, pop_size: 2, seed: 1}
"""
QUICK = ["--model=tiny", "--steps=8", "--population=2", "--seed=0", "--set=training.evo_steps=2"]
QUICK += ["--set=max_output_tokens=4"]
REWARD = "--reward=rewards.py:digits"
TOKENS = torch.arange(3, 20)[None]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return language.saved_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _files(_own_folder_and_seed, model_folder, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # loading a reward adds its folder
    shutil.copytree(model_folder, "tiny")
    Path("rewards.py").write_text(REWARDS)
    write("data.jsonl", rows(20))


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        capsys.readouterr()
        try:
            main(list(arguments))
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


def write(name, data):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in data))
    return name


def train(algorithm="GRPO", task="data.jsonl", evo_steps=2, settings=None, **options):
    defaults = {"model": "tiny", "steps": 8, "population": 2, "seed": 0, "network": {"r": 4}}
    values = {"lr": (5e-3, 3e-2), "max_output_tokens": 4}
    if algorithm not in ("DPO", "SFT"):
        defaults["reward"], values["group_size"] = "rewards.py:digits", 4
    options["hyperparameters"] = values | options.get("hyperparameters", {})
    settings = {"training.evo_steps": evo_steps} | (settings or {})
    return agilerl.train(algorithm, task, **defaults | options, settings=settings, progress=False)


def resume(folder, **options):
    return agilerl.resume(folder, progress=False, **options)


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def assert_same_runs(*runs, **objects):
    assert_same(*(RunFolder(run.out).read_checkpoint() for run in runs))
    assert_same(*([run.journal, run.score] for run in runs))
    assert_same(*(agilerl.load(run.out, **objects).state_dict() for run in runs))


def recording(seen):
    def reward(completion, answer, question):
        seen.append(question)
        return digits(completion, answer, question)

    return reward


@pytest.mark.parametrize("name", ["GRPO", "GSPO", "CISPO", "DPO", "SFT"])
def test_the_held_out_score_rises(name):
    data, test = rows(64)[:40], rows(64)[40:]
    run = train(name, data, 16, steps=96, test=test)
    untrained = type(run.best)(model_name="tiny", max_output_tokens=4)
    reward = {} if name in ("DPO", "SFT") else {"reward": digits}
    before, after = (agilerl.evaluate(agent, test, **reward) for agent in (untrained, run.best))
    error = math.hypot(before.std, after.std) / len(test) ** 0.5
    assert min(after.mean, run.score) > before.mean + max(0.3, 3 * error)


def test_steps_are_rows_and_held_out_rows_are_kept_apart():
    seen = []
    run = train(reward=recording(seen), steps=24, evo_steps=12, held_out=8)
    assert (run.steps, run.generations, run.evaluation_steps) == (24, 1, 12)
    trained, ranked, scored = seen[:96], seen[96:104], seen[104:]
    batches = [trained[start : start + 16] for start in range(0, 96, 16)]  # members take turns
    assert batches[0::2] == batches[1::2] and ranked[:4] == ranked[4:]
    assert [len(set(part)) for part in (trained, ranked, scored, seen)] == [12, 4, 4, 20]
    assert train("SFT", steps=7, population=3).steps == 7


def test_a_prompt_that_repeats_is_on_one_side_only():
    seen = []
    train(
        task=rows(8) * 3, reward=recording(seen), steps=18, evo_steps=18, population=1, held_out=5
    )
    trained, ranked, scored = map(set, (seen[:72], seen[72:75], seen[75:]))
    assert (len(trained), len(ranked), len(scored), len(set(seen))) == (6, 1, 1, 8)


def test_held_out_rows_that_are_also_training_rows_get_a_notice(caplog):
    train("SFT", steps=2, test=rows(20)[:4])
    assert any(r.levelname == "WARNING" and "held" in r.getMessage() for r in caplog.records)


def test_the_final_score_shares_no_prompt_with_the_ranking():
    seen = []
    run = train(reward=recording(seen), steps=1, population=1, test=rows(24)[21:] * 2)
    end = 4 + run.journal[0]["evaluation_steps"]
    assert not set(seen[4:end]) & set(seen[end:])


@pytest.mark.parametrize("settings", [{}, {"training.score_episodes": 2}])
def test_eval_uses_no_row_that_ranked_the_members(cli, settings):
    Path("rewards.py").write_text("def digits(c, a, question):\n    print(question)\n    return 0")
    own = [f"--set={key}={value}" for key, value in settings.items()]
    short = ["--steps=1", "--population=1", "--held-out=12", "--out=run", "--quiet"]
    seen = cli("train", "GRPO", "data.jsonl", *QUICK, REWARD, *short, *own)[2].splitlines()
    ranked = [line for line in seen if "=?" in line][8:][
        : config("run")["training"]["eval_episodes"]
    ]
    evaluated = [line for line in cli("eval", "run")[2].splitlines() if "=?" in line]
    assert ranked and evaluated and not set(ranked) & set(evaluated)


def test_a_target_stops_a_run():
    run = train("DPO", rows(60), 8, steps=1000, target=0.8, held_out=30)
    assert run.solved and run.steps < 100 and run.score >= 0.8
    assert not train("SFT", target=0).solved


def test_the_journal_has_completions_and_the_share_of_groups_with_equal_rewards():
    calls = []

    def reward(completion, answer, question):
        calls.append((question, completion))
        return 0 if len(calls) <= 4 else len(calls) % 4

    run = train(reward=reward, steps=4, evo_steps=4, population=1)
    (metrics,) = [member["metrics"] for member in run.journal[0]["members"]]
    assert metrics["equal_reward_groups"] == 0.25 and metrics["reward"] == 1.125
    assert {sample["reward"] for sample in metrics["samples"]} == {0, 3}
    shown = {(f"<user>{question}<end>\n<assistant>", text) for question, text in calls}
    assert {(sample["prompt"], sample["completion"]) for sample in metrics["samples"]} <= shown


def test_rank_and_hyperparameters_both_evolve():
    run = train("SFT", steps=64, population=4, held_out=2)
    members = [member for row in run.journal for member in row["members"]]
    assert len({member["parameters"] for member in members}) > 1
    rates = [member["hyperparameters"]["lr"] for member in members]
    assert set(rates[4:]) - set(rates[:4])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("GRPO", {"beta": 0.1, "batch_size": 4}),
        ("DPO", {"use_separate_reference_adapter": True, "batch_size": 2}),
    ],
)
def test_a_resume_from_another_folder_is_exact(name, values, monkeypatch):
    options = {"task": write("six.jsonl", rows(6)), "held_out": 3, "hyperparameters": values}
    options["network"] = {"r": 4, "lora_dropout": 0.1}
    whole = train(name, steps=16, out=Path("whole").absolute(), **options)
    train(name, steps=8, out="parts", **options)
    monkeypatch.chdir("whole")
    assert_same_runs(whole, resume("../parts", steps=16))
    references = {m["reference_pass"] for m in RunFolder(whole.out).read_checkpoint()["members"]}
    assert references == {2 if name == "DPO" else 0}


def test_a_run_survives_a_reward_that_fails():
    def failing(after, bad):
        seen = []
        return lambda *call: recording(seen)(*call) if len(seen) < after else bad()

    row = r".*(line|row) \d+ of .*data.jsonl"
    with pytest.raises(ValueError, match=f"raised ZeroDivisionError{row}"):
        train(reward=failing(30, lambda: 1 / 0), out="run")
    for after, value in ((0, None), (9, "one"), (17, math.nan)):  # the last is in the ranking
        with pytest.raises(ValueError, match=f"returned {value!r}{row}"):
            resume("run", reward=failing(after, lambda value=value: value))
    assert RunFolder("run").read_checkpoint()["generation"] == 1
    assert_same_runs(train(reward=digits), resume("run", reward=digits))


def test_objects_are_passed_again_to_resume():
    objects = {"task": datasets.Dataset.from_list(rows(20)), "reward": digits}
    objects |= {"model": language.model(seed=1), "tokenizer": language.tokenizer()}
    train(steps=4, out="run", **objects)
    for name in objects:
        with pytest.raises(ValueError, match=f"Pass it again from Python, as {name}="):
            resume("run", **objects | {name: None})
    with pytest.raises(ValueError, match="other base weights"):
        resume("run", **objects | {"model": language.model()})
    with pytest.raises(ValueError, match="model="):
        agilerl.load("run")
    assert_same_runs(train(**objects), resume("run", steps=8, **objects), model=objects["model"])


def test_a_gym_is_a_task():
    train("SFT", language.gym(SFT), steps=4, out="run")
    whole = train("SFT", language.gym(SFT))
    assert_same_runs(whole, resume("run", steps=8, task=language.gym(SFT)))
    with pytest.raises(ValueError, match="takes no held_out"):
        train("SFT", language.gym(SFT), held_out=4)


def test_a_gym_that_deals_in_another_order_is_refused():
    train("SFT", language.gym(SFT, seed=1), out="run")
    with pytest.raises(ValueError, match="has changed"):
        resume("run", steps=16, task=language.gym(SFT, seed=2))


def test_changed_data_is_refused_and_moved_data_is_not():
    train("SFT", out="run")
    saved = config("run")
    with pytest.raises(ValueError, match="has changed"):
        resume("run", steps=12, template="so {question}")
    Path("data.jsonl").rename("moved.jsonl")
    write("data.jsonl", [*rows(19), rows(20)[19] | {"target": "other"}])
    with pytest.raises(ValueError, match="has changed"):
        resume("run", steps=12)
    assert config("run") == saved
    assert resume("run", steps=12, task="moved.jsonl").steps == 12


def test_a_manifest_runs_and_the_config_that_it_leaves_runs_it_again(monkeypatch):
    Path("run.yaml").write_text(MANIFEST)
    run = agilerl.train("run.yaml", out=Path("run").absolute(), progress=False)
    assert (run.steps, run.generations) == (8, 2)
    sample = run.journal[0]["members"][0]["metrics"]["samples"][0]
    assert sample["prompt"].startswith("<system>Add Up<end>\n<user>is ")
    assert run.journal[0]["members"][0]["parameters"] == 2 * 2 * (32 + 32)
    monkeypatch.chdir("run")
    assert_same_runs(run, agilerl.train("config.yaml", progress=False))


@pytest.mark.parametrize(
    ("chat", "text"), [(None, "<user>add 1+2 now<end>\n<assistant>"), (False, "add 1+2 now")]
)
def test_a_loaded_champion_answers_as_in_training_and_runs_no_reward_file(chat, text):
    Path("template.txt").write_text("add {question} now\n")
    run = train(template="template.txt", chat=chat, hyperparameters={"max_output_tokens": 8})
    for name in ("template.txt", "imported"):
        Path(name).unlink()
    answer, words = agilerl.load(run.out).act("1+2"), language.tokenizer()
    assert not Path("imported").exists()
    base = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    plain = peft.PeftModel.from_pretrained(base, run.out / "best" / "adapter")
    ids = torch.tensor([words(text)["input_ids"]])
    expected = plain.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert answer == words.decode(expected[expected > language.END]) == run.best.act("1+2")
    torch.testing.assert_close(plain(TOKENS).logits, run.best.actor(TOKENS).logits)


def test_evaluate_takes_a_file_a_list_or_a_gym():
    agent, data = train(steps=4).best, rows(8)
    write("data.jsonl", data)
    state = agent.state_dict()
    expected = sorted(digits(agent.act(row["question"]), 0, 0) for row in data)
    for result in (
        agilerl.evaluate(agent, "data.jsonl", reward="rewards.py:digits"),
        agilerl.evaluate(agent, data, reward=digits),
        agilerl.evaluate(agent, language.gym(GRPO, test=data)),
    ):
        assert sorted(result.returns) == expected
    few = agilerl.evaluate(agent, data, reward=digits, episodes=3, template="so {question}")
    assert len(few.returns) == 3
    assert_same(agent.state_dict(), state)
    with pytest.raises(ValueError, match="A reward is needed"):
        agilerl.evaluate(agent, data)


def test_train_resume_eval_and_export(cli):
    for name, part in (("own.jsonl", rows(20)[:14]), ("test.jsonl", rows(20)[14:])):
        write(name, [{"Problem": row["question"], "sum": row["answer"]} for row in part])
    data = ["own.jsonl", "--test=test.jsonl", "--columns", "question=Problem, answer=sum"]
    form = ["--template", "add {question}", "--chat=false", "--set=network.r=8", "--set=lr=1e-2"]
    code, out, _ = cli("train", "grpo", *data, *form, *QUICK, REWARD, "--out=run", "--json")
    assert code == 0 and json.loads(out)["steps"] == 8
    first = next(e for e in RunFolder("run").journal.events() if "members" in e)["members"][0]
    assert first["metrics"]["samples"][0]["prompt"] in {f"add {r['prompt']}" for r in rows(14)}
    assert all(8 in shape for shape in first["architecture"]["adapter"].values())

    result = json.loads(cli("resume", "run", "--steps=12", "--json")[1])
    scores = json.loads(cli("eval", "run", "--json")[1])
    assert (result["steps"], scores["mean"], len(scores["returns"])) == (12, result["score"], 3)
    other = json.loads(cli("eval", "run", "--task=data.jsonl", REWARD, "--json")[1])
    assert len(other["returns"]) == 20

    assert cli("export", "run", "--merged", "merged")[0] == 0
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits
    torch.testing.assert_close(merged, agilerl.load("run").actor(TOKENS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(merged, language.model()(TOKENS).logits, atol=1e-2)
    words, asked = transformers.AutoTokenizer.from_pretrained("merged"), {"role": "user"}
    assert words.apply_chat_template([asked | {"content": "1"}], tokenize=False) == "add 1"
    assert "is not empty" in cli("export", "run", "--merged", "merged")[2]


def test_an_sft_run_is_the_model_of_a_dpo_run(cli):
    tuned = train("SFT", out="sft").best
    own = ["--model=sft", "--set=lr=1e-9", "--held-out=0.2", "--out=dpo"]
    assert cli("train", "DPO", "data.jsonl", *QUICK, *own)[0] == 0
    run = resume("dpo", steps=12)
    assert run.journal[0]["members"][0]["metrics"]["loss"] == pytest.approx(math.log(2))
    logits = (agent.actor(TOKENS).logits for agent in (agilerl.load("dpo"), tuned))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_a_model_with_no_pad_token_or_chat_template_gets_notices(caplog):
    model = language.saved_model("bare", pad_token=None, chat_template=None)
    assert math.isfinite(train("SFT", model=model).score)
    assert caplog.text.count("no pad token") == caplog.text.count("no chat template") == 1
    with pytest.raises(ValueError, match=r"no chat template.*--chat false"):
        train(model=model)
    assert math.isfinite(train(model=model, chat=False).score)


def test_a_prompt_over_the_limit_is_dropped_and_named(caplog):
    write("data.jsonl", [*rows(20), rows(1)[0] | {"question": "1" * 40}])
    assert math.isfinite(train(hyperparameters={"max_model_len": 24}).score)
    assert "Dropped 1 of" in caplog.text and "21 of" in caplog.text and "44 tokens" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("SFT data.jsonl --columns target=reply", "no column 'reply'"),
        ("SFT data.jsonl --columns target", "OURS=THEIRS"),
        ("DPO few.jsonl", "no column 'chosen'"),
        ("SFT empty.jsonl", "empty.jsonl"),
        ("SFT few.jsonl", "2 rows, too few"),
        ("SFT data.jsonl --held-out 20", "too few to hold out 20"),
        ("SFT data.jsonl --held-out 1", "held_out"),
        ("SFT data.jsonl --held-out 4 --test few.jsonl", "held_out does not apply"),
        ("SFT data.jsonl --set max_model_len=4", "the limit is 4"),
        ("SFT data.jsonl --chat perhaps", "true or false"),
        ("SFT data.jsonl --template absent.txt", "absent.txt"),
        ("SFT data.jsonl --model .", "Cannot load a causal language model"),
        ("SFT data.jsonl --model ./no/such/folder", "no folder"),
        ("SFT data.jsonl --reward rewards.py:digits", "reward"),
        ("GRPO data.jsonl", "A reward is needed"),
        ("GRPO data.jsonl --reward rewards.py", "FILE.py:FUNCTION"),
        ("GRPO data.jsonl --reward absent.py:digits", "no reward file"),
        ("GRPO data.jsonl --reward rewards.py:absent", "has no function absent"),
        ("GRPO data.jsonl --reward rewards.py:short", "(completion, answer, question)"),
        ("SFT data.jsonl --set environment.num_envs=4", "num_envs has no meaning"),
        ("SFT data.jsonl --set training.eval_steps=4", "eval_steps has no meaning"),
        ("SFT data.jsonl --set replay_buffer.max_size=4", "replay_buffer has no meaning"),
        ("SFT data.jsonl --set training.eps_end=0.1", "eps_end"),
        ("SFT data.jsonl --set network.latent_dim=8", "latent_dim"),
        ("SFT data.jsonl --set network.target_modules=[absent]", "match no layer"),
        ("SFT data.jsonl --set environment.config.tempalte=a", "'template'"),
        ("SFT data.jsonl --set group_size=4", "group_size"),
        ("SFT data.jsonl --dataset few.jsonl", "dataset has no meaning"),
        ("SFT data.jsonl --engine stacked", "auto or plain"),
        ("DQN CartPole-v1", "model"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_run(cli, arguments, cause):
    write("few.jsonl", [{"prompt": text, "target": text} for text in "ab"])
    write("empty.jsonl", [])
    code, out, err = cli("train", "--model=tiny", "--steps=2", "--population=1", *arguments.split())
    assert (code, out) == (2, "") and not Path("runs").exists()
    assert cause in err.splitlines()[-1]
    assert err.splitlines()[-1].startswith("Error: ") and "Traceback" not in err


def test_other_mistakes(cli):
    with pytest.raises(ValueError, match="needs a model"):
        train("SFT", model=None)
    with pytest.raises(ValueError, match="'template'"):
        train("SFT", tempalte="{question}")
    code, _, err = cli("train", "SFT", "data.jsonl", "--modle=tiny")
    assert code == 2 and "--model" in err
    code, _, err = cli("train", "GRPO", "data.jsonl", *QUICK, "--reward=rewards.py:broken")
    assert code == 2 and "raised KeyError" in err and "Traceback" not in err


def test_an_algorithms_hyperparameters_are_listed(cli):
    lines = {line.split()[0]: line for line in cli("algorithms", "GRPO")[1].splitlines()}
    assert {"lr", "beta", "group_size"} <= set(lines) and "dapo" in lines["loss_type"]


def test_listings_and_help_import_nothing_heavy():
    done = python(
        "-c",
        "import sys, agilerl.cli\n"
        "for words in ('plugins', 'algorithms', 'train --help', 'export --help'):\n"
        "    agilerl.cli.main(words.split())\n"
        "assert agilerl.HAS_LLM_DEPENDENCIES\n"
        "assert not {'torch', 'transformers', 'peft', 'datasets'} & set(sys.modules)",
    )
    for words in ("agilerl-llm", "CISPO", "--reward", "--held-out", "--merged"):
        assert words in done.stdout
