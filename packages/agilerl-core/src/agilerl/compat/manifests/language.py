"""The keys of language models."""

import logging
import math
import pkgutil
from collections.abc import Mapping

import agilerl
from agilerl.compat.keywords import Only
from agilerl.compat.manifests.draft import Draft
from agilerl.compat.manifests.search import generation_steps
from agilerl.errors import UsageError, integer, number, truth
from agilerl.plugins import translation
from agilerl.plugins.hooks import AlgorithmEntry
from agilerl.plugins.registry import registry

_log = logging.getLogger("agilerl")
_DATA = "environment.config"
_QUANTISATIONS = {"nf4": "4bit", "int8": "8bit"}
_FOR_SPEED = """
    calc_position_embeddings use_liger_kernel use_mamba_kernels cast_logprobs_to_fp32 chunk_rows
    activation_offload moe_lora_recompute use_sequence_packing hf_generate_chunk_size max_row_tokens
    fuse_actor_critic_pass use_memory_efficient_params
"""
_FOR_VLLM = "vllm_lora_export_dir vllm_max_logprob_gap vllm_max_clip_fraction"
_OTHER_LOSSES = """
    mini_batch_size critic_warmup_steps share_grad_clip use_bias_correction_kl kl_clamp
    off_policy_token_mask_bounds off_policy_sequence_mask_threshold profiling_config
"""
_OTHER_SAMPLING = (
    "thinking_token_budget constrain_answer_pattern answer_pattern answer_continuation"
)
_NOT_FOR_LANGUAGE = "eval_steps eval_loop learning_delay eps_start eps_end eps_decay"


def translate(draft: Draft, entry: AlgorithmEntry, kind: object) -> None:
    """`kind` is the manifest's `env_type`."""
    samples = any(option.name == "reward" for option in entry.options)
    _model(draft)
    _algorithm(draft)
    _as_in_constructors(draft, entry)
    if samples:
        _generation(draft)
    _data(draft, samples)
    _budget(draft, samples, counts_turns=samples and kind != "reasoning")


def _model(draft: Draft) -> None:
    def given(key: str, other: str = "") -> object:
        return draft.take(f"network.{other or key}", f"algorithm.{key}")

    draft.default("network.model", given("pretrained_model_name_or_path"))
    draft.default("algorithm.max_model_len", draft.take("network.max_context_length") or 1024)
    if (lora := given("lora_config")) is not None:
        draft.default("network.lora", lora)
        draft.move("network.lora.lora_r", "network.lora.r")
        draft.only("network.lora.task_type", ["CAUSAL_LM"], "The model is a causal one.")
        for key, value in {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}.items():
            draft.default(f"network.lora.{key}", value)
    draft.default("network.lora", False)
    if isinstance(bits := draft.get("algorithm.quantization"), Mapping):
        draft.move("algorithm.quantization", "network.model_config.quantization_config")
    elif bits in _QUANTISATIONS:
        draft.default(
            "network.quantization", _QUANTISATIONS[str(draft.take("algorithm.quantization"))]
        )
    draft.move("algorithm.attn_implementation", "network.model_config.attn_implementation")
    if isinstance(draft.get("algorithm.fsdp"), Mapping):
        draft.only("algorithm.fsdp", [{}], "Give `fsdp: true`, which has no settings.")
        draft.set("algorithm.fsdp", True)
    draft.refuse("Name the layers in lora_config.target_modules.", "algorithm.lora_target_scope")


def _algorithm(draft: Draft) -> None:
    def paths(keys: str) -> list[str]:
        return [f"algorithm.{key}" for key in keys.split()]

    draft.move("algorithm.seed", "training.seed")
    draft.drop("they change no result, and passes are packed and sized", *paths(_FOR_SPEED))
    draft.drop("vLLM gets its adapters and its correction without them", *paths(_FOR_VLLM))
    if not draft.get("algorithm.beta"):
        draft.drop(
            "with no KL term, groups of equal rewards are skipped", *paths("filter_zero_adv")
        )
    draft.drop("a completion has one advantage", *paths("turn_advantage_trajectory_fallback"))
    draft.refuse("docs/llm-algorithms.md has the losses that there are.", *paths(_OTHER_LOSSES))
    draft.refuse("Limit a completion with max_output_tokens.", *paths(_OTHER_SAMPLING))
    schedule = "algorithm.cosine_lr_schedule_config"
    steps = draft.take(f"{schedule}.num_steps", f"{schedule}.num_epochs")
    draft.default("algorithm.schedule_steps", steps)
    draft.move(f"{schedule}.warmup_proportion", "algorithm.warmup_proportion")
    draft.refuse("The step size falls to 0.", f"{schedule}.min_lr_ratio")
    draft.refuse("It has num_steps and warmup_proportion.", schedule)


def _as_in_constructors(draft: Draft, entry: AlgorithmEntry) -> None:
    """The other keys of `algorithm` are keywords that AgileRL 2.7 had too."""
    if (granularity := draft.take("algorithm.action_granularity")) is not None:
        draft.set("algorithm.advantage_granularity", granularity)
    for key in ("advantage_granularity", "importance_sampling_level"):
        if draft.get(f"algorithm.{key}") == "auto":
            draft.has_their_keys = True
            draft.remove(f"algorithm.{key}")
    rules = translation.rules_for(registry().load("algorithm", entry.name), "__init__")
    for key, rule in rules.items():
        if isinstance(rule, Only) and (value := draft.take(f"algorithm.{key}")) is not None:
            rule(key, {key: value}, None)
    if isinstance(pair := draft.get("algorithm.clip_coef"), list) and len(pair) == 2:
        rules["clip_coef"]("clip_coef", bounds := dict[str, object](clip_coef=pair), None)
        draft.set("algorithm", draft.mapping("algorithm") | bounds)


def _generation(draft: Draft) -> None:
    config, flag = draft.mapping("algorithm.vllm_config"), draft.remove("algorithm.use_vllm")
    draft.remove("algorithm.vllm_config")
    if arguments := draft.take("algorithm.vllm_engine_args"):
        config["engine_args"] = arguments
    if not (bool(config) if flag is None else truth("use_vllm", flag)) or draft.is_trial:
        return
    if agilerl.HAS_VLLM:
        draft.default("network.use_vllm", True)
        given = {key: value for key, value in config.items() if value is not None}
        kind = pkgutil.resolve_name("agilerl.utils.algo_utils:VLLMConfig")
        draft.default("network.vllm_config", translation.translate(kind, "__init__", given))
    else:
        _log.warning("vLLM is not installed, so the completions are sampled without it.")


def _data(draft: Draft, samples: bool) -> None:
    draft.drop("the algorithm says what it learns from", "environment.objective")
    draft.drop("each episode has an environment", "environment.num_envs", shared=True)
    source = draft.take(*(f"environment.{key}" for key in ("hf_dataset_id", "dataset_path")))
    game = draft.take("environment.env_name", "environment.env_url")
    draft.only("environment.factory", ["gem:make"], "Name a function of no id as the entrypoint.")
    draft.default("environment.name", draft.get("environment.entrypoint"))
    if name := draft.remove("environment.dataset") or source or game:
        draft.set("environment.name", name)
    if isinstance(config := draft.take("environment.env_config"), Mapping):
        config = dict(config)
        if prompt := config.pop("system_prompt", None):
            user = {"role": "user", "content": "{question}"}
            config["template"] = [{"role": "system", "content": prompt}, user]
        draft.set(_DATA, config | draft.mapping(_DATA))

    renamed = draft.take("environment.columns") or {}
    if not isinstance(renamed, Mapping):
        raise UsageError(f"environment.columns must map old names to new ones, not {renamed!r}.")
    columns = {new: old for old, new in renamed.items()}
    if response := draft.take("environment.response_column"):
        columns["target"] = columns.pop(response, response)
    draft.default(f"{_DATA}.columns", columns or None)
    if (share := draft.take("environment.train_test_split")) is not None:
        draft.default(f"{_DATA}.held_out", round(1 - number("train_test_split", share, 0, 1), 9))
    if (template := draft.take("environment.prompt_template")) is not None:
        if not isinstance(template, Mapping):
            raise UsageError(
                f"prompt_template must map roles, as in user_1, to text: {template!r}."
            )
        messages = [{"role": str(k).partition("_")[0], "content": v} for k, v in template.items()]
        draft.default(f"{_DATA}.template", messages)
    draft.move("environment.apply_chat_template", f"{_DATA}.chat")
    draft.refuse("Give each row a chat_template_kwargs.", "environment.chat_template_kwargs")
    file = draft.take("environment.reward_file_path", "environment.rubric_file_path")
    function = draft.take("environment.reward_fn_name", "environment.rubric_name")
    if file and function:
        draft.default(f"{_DATA}.reward", f"{file}:{function}")
    for key in ("max_reward", "max_turns"):
        if samples:
            draft.move(f"environment.{key}", f"{_DATA}.{key}")
        draft.drop("there are no episodes", f"environment.{key}")


def _budget(draft: Draft, samples: bool, counts_turns: bool) -> None:
    """There a batch counts prompts, and here completions. `max_steps` is for the population."""
    prompts = draft.count("algorithm.batch_size", 16)
    group = draft.count("algorithm.group_size", 1) if samples else 1
    draft.set("algorithm.batch_size", prompts * group)
    for bound in ("min", "max"):
        if (size := draft.get(path := f"mutation.rl_hp_selection.batch_size.{bound}")) is not None:
            draft.set(path, group * integer(path, size))
    evaluation = draft.count("training.evaluation_interval", 10)
    draft.take("training.evaluation_interval")
    draft.refuse("Give evo_steps, in batches.", "training.evo_epochs")
    batches = generation_steps(draft, draft.count("training.evo_steps", 20), evaluation)
    draft.set("training.evo_steps", batches * prompts)
    steps, epochs = draft.remove("training.max_steps"), draft.take("training.num_epochs")
    if epochs is not None and not samples and draft.get("training.steps") is None:
        draft.default(f"{_DATA}.epochs", epochs)
    elif steps is not None:
        rows = integer("training.max_steps", steps) / (group if counts_turns else 1)
        draft.default("training.steps", math.ceil(rows))
    paths = (f"training.{key}" for key in _NOT_FOR_LANGUAGE.split())
    draft.drop("held-out rows score a language model", *paths, shared=True)
    draft.drop("held-out rows score a language model", "training.eval_greedy")
    draft.refuse("Members are scored greedily.", "training.eval_samples_per_task")
    draft.refuse("Each batch is learned as it is sampled.", "replay_buffer.kind")
