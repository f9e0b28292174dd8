"""AgileRL's manifests and its `LocalTrainer`."""

import json
from pathlib import Path

import pytest
import yaml

import agilerl
import language
from agilerl import LocalTrainer
from agilerl.cli import main
from agilerl.compat.manifests import claims, translate
from agilerl.models import DQNSpec, MlpSpec, MutationSpec, NetworkSpec, TrainingSpec
from agilerl.training.validation import problems_of
from support import ROOT

POLE = """\
algorithm:
  name: DQN
  batch_size: 8
  cudagraphs: false
environment:
  name: CartPole-v1
  num_envs: 2
  sync: true
network:
  arch: mlp
  latent_dim: 8
  encoder_config: {hidden_size: [8]}
  head_config: {hidden_size: [8], output_vanish: false}
mutation:
  probabilities: {no_mut: 0, arch_mut: 0, params_mut: 0, rl_hp_mut: 1}
  rl_hp_selection:
    lr: {min: 0.000001, max: 0.1}
selection_strategy:
  tournament_size: 2
replay_buffer: {memory_size: 500}
training:
  max_steps: 60
  evo_steps: 20
  population_size: 3
  eval_steps: 10
  score_episodes: 2
"""
GRPO = """\
algorithm:
  name: GRPO
  batch_size: 3
  group_size: 4
  use_vllm: false
  vllm_config: {sleep_mode: true}
environment:
  env_type: reasoning
  dataset: sums.jsonl
  columns: {problem: question}
  reward_file_path: judge.py
  reward_fn_name: right
  prompt_template: {system_0: Be brief., user_1: "{question}?", assistant_2: "It is"}
  train_test_split: 0.7
  max_reward: 2
mutation: {rl_hp_selection: {batch_size: {min: 1, max: 5}}}
selection_strategy: {}
network:
  pretrained_model_name_or_path: tiny
  max_context_length: 99
  lora_config: {lora_r: 2, task_type: CAUSAL_LM}
training: {max_steps: 600, pop_size: 2, evo_steps: 10, evaluation_interval: 5}
"""


def changed(text, **sections):
    content = yaml.safe_load(text)
    for name, keys in sections.items():
        content[name] = keys and content.get(name, {}) | keys
    return content


def train(content, **options):
    Path("run.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return agilerl.train("run.yaml", seed=0, progress=False, **options)


def rates(run):
    return [[row["lr"] for row in run.history if row["generation"] == n] for n in (1, 2, 3)]


def test_every_member_mutates_by_one_factor_from_the_first_generation_on():
    run = train(changed(POLE))
    assert (run.steps, run.generations) == (180, 3)
    first, second, _ = rates(run)
    assert {round(rate / 1e-4, 6) for rate in first} <= {0.8, 1.2}  # from AgileRL's default
    assert {round(rate / 1e-4, 6) for rate in second} <= {0.64, 0.96, 1.44}
    assert (run.best.tau, run.best.learn_step, run.best.eps_end) == (0.001, 5, 0.1)
    stored = yaml.safe_load((run.out / "config.yaml").read_text())
    assert stored["replay_buffer"] == {"max_size": 500}
    assert stored["training"]["eval_episodes"] == 2  # one in each environment


def test_a_translated_run_resumes_exactly():
    whole = train(changed(POLE), out="whole")
    train(changed(POLE), steps=120, out="halves")
    assert rates(agilerl.resume("halves", steps=180, progress=False)) == rates(whole)


def test_without_a_selection_strategy_nothing_evolves():
    first, second, third = rates(train(changed(POLE, selection_strategy=None)))
    assert first == second == third


def test_keywords_and_settings_override_it():
    run = train(changed(POLE), population=1, settings={"training.max_steps": 40, "lr": 0.5})
    assert run.steps == 40
    assert run.best.lr == 0.5


def test_multi_frequency_gets_its_brackets():
    strategy = {"strategy": "multi_frequency", "n_subpopulations": 3, "n_survivors": 1}
    content = changed(POLE, training={"population_size": 18}) | {"selection_strategy": strategy}
    found = translate(content)
    assert found["training"]["selection"] == "multi_frequency"
    sizes = {"winners": 2, "survivors": 1, "migrants": 2}
    assert found["multi_frequency"] == {"periods": [1, 5, 10], **sizes}
    with pytest.raises(ValueError, match=r"has 6 members.* 2, 1, 2, 2"):
        train(content | {"selection_strategy": strategy | {"n_losers": 2}})


def test_a_language_models_batches_become_rows_and_completions():
    found = translate(changed(GRPO))
    assert found["algorithm"]["batch_size"] == 12
    assert found["algorithm"]["max_model_len"] == 99
    assert found["mutation"]["rl_hp_selection"]["batch_size"]["max"] == 20
    assert (found["training"]["steps"], found["training"]["evo_steps"]) == (600, 15)
    assert found["tournament_selection"]["period"] == 2
    lora = {"r": 2, "lora_alpha": 32, "lora_dropout": 0.05}
    assert found["network"] == {"model": "tiny", "lora": lora}
    config = found["environment"]["config"]
    assert [message["role"] for message in config.pop("template")] == [
        "system",
        "user",
        "assistant",
    ]
    assert config == {
        "columns": {"question": "problem"},
        "held_out": 0.3,
        "reward": "judge.py:right",
        "max_reward": 2,
    }


def test_a_pair_of_ratios_is_no_range():
    keys = {"name": "CISPO", "clip_coef": [0.8, 2.0], "advantage_granularity": "auto"}
    found = translate(changed(GRPO, algorithm=keys))["algorithm"]
    assert (found["clip_coef"], found["clip_high"], found["adv_norm"]) == (0.2, 1, "mean_only")
    assert "advantage_granularity" not in found


def test_a_language_model_is_scored_more_often_than_it_evolves():
    language.saved_model()
    Path("judge.py").write_text("def right(completion, answer, question):\n    return 2.0\n")
    rows = (json.dumps({"problem": f"{n} + 1"}) for n in range(20))
    Path("sums.jsonl").write_text("\n".join(rows))
    training = {"max_steps": 18, "evo_steps": 2, "evaluation_interval": 1}
    mutation = {"probabilities": {"no_mut": 0, "arch_mut": 0, "params_mut": 0}}
    mutation["rl_hp_selection"] = {"lr": {"min": 1e-9, "max": 1}}
    content = changed(GRPO, training=training, mutation=mutation)
    run = train(content, hyperparameters={"max_output_tokens": 2})
    first, second, third = rates(run)
    assert first == second
    assert not set(second) & set(third)
    assert run.journal[0]["members"][0]["metrics"]["accuracy"] == 1


def test_a_bandits_target_is_a_sum_of_pulls():
    environment = {"name": "flowers", "features": "x.csv", "targets": "y.csv"}
    training = {"target_score": 90, "eval_steps": 200, "eval_loop": 2}
    found = translate(
        {"algorithm": {"name": "NeuralTS"}, "environment": environment, "training": training}
    )
    assert found["environment"]["name"] == "x.csv"
    assert (found["training"]["target_score"], found["training"]["eval_episodes"]) == (0.45, 400)


def test_a_team_is_scored_by_its_sum_under_mpes_present_name():
    environment = {"name": "pettingzoo.mpe.simple_spread_v4"}
    content = {"algorithm": {"name": "MATD3"}, "environment": environment}
    assert claims(content)
    found = translate(content)["environment"]
    assert (found["name"], found["config"]) == ("mpe2.simple_spread_v4", {"aggregate": "sum"})


@pytest.mark.parametrize(
    ("buffer", "n_step", "alpha"),
    [
        ({"n_step_buffer": True, "n_step_buffer_args": {"n_step": 5}}, 5, None),
        ({"n_step_buffer": False, "per_buffer": False}, 1, 0),
        ({"per_buffer": True, "per_buffer_args": {"alpha": 0.7}}, 4, 0.7),
    ],
)
def test_the_buffers_keys_become_hyperparameters(buffer, n_step, alpha):
    found = translate({"algorithm": {"name": "Rainbow DQN", "n_step": 4}, "replay_buffer": buffer})
    assert (found["algorithm"]["n_step"], found["algorithm"].get("alpha")) == (n_step, alpha)


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (POLE, {"training": {"rollout_mode": "async"}}, "own service"),
        (POLE, {"training": {"pop_size": 3, "population": 3}}, "population"),
        (POLE, {"selection_strategy": {"n_winners": 1}}, "strategy: multi_frequency"),
        (POLE, {"network": {"arch": "transformer"}}, "arch"),
        (POLE, {"replay_buffer": {"per_buffer": True}}, "Only RainbowDQN"),
        (GRPO, {"algorithm": {"thinking_token_budget": 5}}, "max_output_tokens"),
        (GRPO, {"algorithm": {"whiten_advantages": True}}, "override `advantages`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(text, changes, message):
    with pytest.raises(ValueError, match=message):
        train(changed(text, **changes))
    assert not Path("runs").exists()


def test_our_own_manifests_keep_their_meaning():
    shared = {
        "algorithm": {"name": "DQN"},
        "environment": {"name": "CartPole-v1", "entrypoint": "my-v1.envs:make"},
        "network": {"encoder_config": {"dropout": 0.1}},
        "training": {"max_steps": 10, "eps_end": 0.2, "learning_delay": 3},
        "tournament_selection": {"tournament_size": 2},
    }
    language = {"algorithm": {"name": "GRPO", "use_vllm": True}, "training": {"max_steps": 5}}
    examples = [yaml.safe_load(path.read_text()) for path in ROOT.glob("examples/**/*.yaml")]
    assert not any(map(claims, [shared, language, *examples]))


def test_validate_lists_its_problems_by_their_lines():
    text = POLE.replace("arch: mlp", "arch: gpt").replace("batch_size: 8", "batch_size: 0")
    Path("run.yaml").write_text(text.replace("tournament_size: 2", "strategy: lottery"))
    assert [problem.line for problem in problems_of("run.yaml")] == [3, 10, 19]


def test_validate_tells_a_missing_file_from_a_mistake(capsys):
    Path("run.yaml").write_text(POLE.replace("  sync: true", "  dataset_path: absent.h5"))
    main(["validate", "run.yaml"])
    assert "run.yaml:8: not on this machine" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main(["validate", "--strict", "run.yaml"])


def test_a_trainer_from_a_manifest_runs_as_train_does():
    content = changed(POLE, training={"seed": 0})
    trainer = LocalTrainer.from_manifest(content)
    assert [member.steps[-1] for member in trainer.population] == [0, 0, 0]
    members, fitness = trainer.train(
        verbose=False, save_elite=True, elite_path="elite.pt", checkpoint_steps=40
    )
    assert fitness == [member.fitness[-1] for member in members]
    assert rates(trainer.run) == rates(train(content))
    assert agilerl.load("elite.pt").fitness[-1] == max(fitness)
    assert len(list(Path().glob("CartPole-v1-DQN_*_40.pt"))) == 3
    with pytest.raises(ValueError, match=r"agilerl\.resume"):
        trainer.train()

    again = LocalTrainer.from_manifest(
        changed(POLE, mutation=None), resume_from_checkpoint="elite.pt"
    )
    elite, observation = agilerl.load("elite.pt"), [[0.1, 0.2, 0.0, -0.3]]
    for member in again.population:
        assert member.lr == elite.lr
        inputs = member.preprocess_observation(observation)
        assert member.actor(inputs).tolist() == elite.actor(inputs).tolist()
    again.close()


def test_a_trainer_from_specs():
    blocks = {name: MlpSpec(hidden_size=[9]) for name in ("encoder_config", "head_config")}
    trainer = LocalTrainer(
        DQNSpec(lr=0.01, net_config=NetworkSpec(latent_dim=8, **blocks)),
        "CartPole-v1",
        TrainingSpec(max_steps=32, evo_steps=16, pop_size=2, eval_steps=5, score_episodes=2),
        MutationSpec(),
        hpo=True,
    )
    members, _ = trainer.train(verbose=False)
    assert [(member.lr, member.steps[-1]) for member in members] == [(0.01, 32)] * 2
    assert trainer.to_manifest()["training"]["selection"] == "tournament"
    assert trainer.to_manifest()["network"]["head_config"]["hidden_size"] == [9]
