"""AgileRL's keywords that differ from ours, by function, class or method.

A keyword is renamed, converted by a function, or taken `Only` at the values that say what happens
here. None is dropped unread. This module imports no heavy library.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass

from agilerl.errors import UsageError, number, truth
from agilerl.plugins.translation import Options, Rule, UnsupportedError


@dataclass(frozen=True)
class Renamed:
    ours: str

    def __call__(self, keyword: str, options: Options, instance: object) -> None:
        if (value := options.pop(keyword)) is not None:
            _set(options, self.ours, value, keyword)


class Only:
    """Values are compared as text, so that no library is needed to name them."""

    def __init__(self, *values: object, advice: str) -> None:
        self.values, self.advice = values, advice

    def __call__(self, keyword: str, options: Options, instance: object) -> None:
        value = options.pop(keyword)
        if str(getattr(value, "value", value)) not in map(str, self.values):
            raise _refusal(keyword, value, self.advice)


def _refusal(keyword: str, value: object, advice: str) -> UnsupportedError:
    return UnsupportedError(f"{keyword}={value!r:.60} is not supported. {advice}")


def _set(options: Options, ours: str, value: object, source: str) -> None:
    if (given := options.get(ours)) is not None and given is not value and given != value:
        raise UsageError(f"{source} sets {ours} to {value!r:.60}, but {given!r:.60} is given too.")
    options[ours] = value


def _set_entry(options: Options, ours: str, key: str, value: object) -> None:
    if not isinstance(given := options.get(ours) or {}, Mapping):
        raise UsageError(f"With {key}, {ours} must be a mapping, not {given!r}.")
    if value is not None:
        options[ours] = {**given, key: value}


# Conversions


def _label(keyword: str, options: Options, instance: object) -> None:
    """It becomes an attribute."""
    if instance is not None:
        vars(instance)[keyword] = options.pop(keyword)


def _networks(keyword: str, options: Options, instance: object) -> None:
    """One of `agilerl.networks` gives way to its body, and brings its settings along."""

    def body(network: object) -> object:
        if isinstance(network, list | tuple):
            return list(map(body, network))
        if (entries := _by_agent(network)) and any(
            hasattr(x, "for_agent") for x in entries.values()
        ):
            return {key: body(entry) for key, entry in entries.items()}
        if not (unpack := getattr(network, "for_agent", None)):
            return network
        trained, settings = unpack()
        for name, value in settings.items():
            _set(options, name, value, f"The {type(network).__name__}")
        return trained

    options[keyword] = body(options[keyword])


def _by_agent(networks: object) -> dict[object, object]:
    """The entries of a mapping or a ModuleDict. Anything else has none."""
    return dict(getattr(networks, "items", dict)())


def _twin_critics(keyword: str, options: Options, instance: object) -> None:
    """AgileRL lists all the agents' first critics, and then their second ones."""
    _networks(keyword, options, instance)
    match options[keyword]:
        case [list(first), list(second)] if len(first) == len(second):
            options[keyword] = list(map(list, zip(first, second, strict=True)))
        case [one, other] if (firsts := _by_agent(one)) and (seconds := _by_agent(other)):
            options[keyword] = {agent: [x, seconds.get(agent)] for agent, x in firsts.items()}


def _sequence_type(keyword: str, options: Options, instance: object) -> None:
    """It says how sequences of `max_seq_len` overlap. Without that length, the kinds coincide."""
    kinds = ["chunked"] + ["maximum", "fifty_percent_overlap"] * ("max_seq_len" not in options)
    Only(*kinds, advice="Sequences never overlap. Leave it out.")(keyword, options, instance)


def _output_activation(keyword: str, options: Options, instance: object) -> None:
    if (name := options[keyword]) in ("Softmax", "GumbelSoftmax"):
        advice = "Leave it out: algorithms read the outputs as logits, and draw from them."
        raise _refusal(keyword, name, advice)


def _vector_space_mlp(keyword: str, options: Options, instance: object) -> None:
    wanted, config = options.pop(keyword), options.pop("mlp_config", None)
    if truth(keyword, wanted):
        options["mlp_config"] = config or {}


def _fixed_latent(keyword: str, options: Options, instance: object) -> None:
    """The parts' `latent_dim` never mutates, so it stays within any bounds that hold at first."""
    bound = number(keyword, options.pop(keyword))
    size = number("latent_dim", options.get("latent_dim", 64))
    if size < bound if keyword.startswith("min") else size > bound:
        raise UsageError(f"latent_dim ({size:g}) lies beyond {keyword} ({bound:g}).")


def _ratio_bounds(keyword: str, options: Options, instance: object) -> None:
    """A pair holds the least and the greatest ratio."""
    if isinstance(pair := options[keyword], list | tuple) and len(pair) == 2:
        options[keyword] = round(1 - number("The lower ratio", pair[0], 0, 1), 12)
        _set(options, "clip_high", round(number("The upper ratio", pair[1], 1) - 1, 12), keyword)


def _quantization(keyword: str, options: Options, instance: object) -> None:
    build = pkgutil.resolve_name("agilerl.utils.llm_utils:build_bnb_quantization_config")
    _set_entry(options, "model_config", keyword, build(options.pop(keyword)))


def _language_wrap(keyword: str, options: Options, instance: object) -> None:
    """Without an accelerator there is nothing to wrap."""
    joined = options.get("accelerator") or getattr(instance, "accelerator", None)
    if not options.pop(keyword) and joined:
        raise _refusal(keyword, False, "Language agents always learn with all their processes.")


def _save_optimizer(keyword: str, options: Options, instance: object) -> None:
    _set(options, "weights_only", not truth(keyword, options.pop(keyword)), keyword)


def _engine_argument(keyword: str, options: Options, instance: object) -> None:
    _set_entry(options, "engine_args", keyword, options.pop(keyword))


def _wandb_option(keyword: str, options: Options, instance: object) -> None:
    key = keyword.removeprefix("wandb_").removeprefix("run_")
    _set_entry(options, "wandb_kwargs", key, options.pop(keyword))


def _gym_factory(keyword: str, options: Options, instance: object) -> None:
    """One gym serves every member the same rows."""
    if (make := options.pop(keyword)) is not None:
        if not callable(make) or options.get("env") is not None:
            raise UsageError("Give either env, or env_fn, a function that makes the gym.")
        options["env"] = make()


_FINETUNE = (
    "finetune_llm_reasoning finetune_llm_preference finetune_llm_sft finetune_llm_dialogue "
    "finetune_llm_multiturn"
)
_BY_CRITIC = "Pass the module itself as critic_network. It gets the observation and the action."
_CHUNKED = "Chunks follow the memory that a pass may take. Set pass_memory."
_TOKEN_RATIO = "Each token's ratio is clipped by itself. GSPO clips a whole completion's."
_GROUP_ADVANTAGE = (
    "An advantage is a completion's reward, standardised within its group. To change that, "
    "override `advantages`."
)
_OUR_ILQL = "ILQL here is a LoRA adapter that learns from a DialogueGym. See `agilerl algorithms`."

KEYWORDS: dict[str, dict[str, Rule]] = {
    # Algorithms
    "RLAlgorithm": {
        "critic_networks": Renamed("critic_network"),
        "actor_network critic_network": _networks,
    },
    "EvolvableAlgorithm.set_training_mode": {"training": Renamed("flag")},
    "CustomAlgorithm": {
        "accelerator": Only(None, advice="To train in several processes, write it as a plugin."),
        "torch_compiler": Only(None, advice="Call `compile()` on its networks yourself."),
    },
    "NetworkGroup": {"eval": Renamed("eval_network"), "shared": Renamed("shared_networks")},
    "OptimizerWrapper": {
        "lr_critic is_llm_optimizer": Only(None, False, advice="Give each network an optimiser.")
    },
    "CustomAlgorithm.reinit_optimizers": {
        "optimizer": Only(None, advice="For one alone, call its `state.clear()`.")
    },
    "PPO": {
        "bptt_sequence_type": _sequence_type,
        "rollout_buffer_config": Only(
            None, {}, advice="Give learn_step, gamma, gae_lambda and max_seq_len to the agent."
        ),
    },
    "RLAlgorithm.test": {
        "callback": Only(None, advice="Call `test` with loop=1, and use each result yourself.")
    },
    "ContinuousAlgorithm.learn": {
        "noise_clip policy_noise": Only(advice="They are keywords of TD3's constructor.")
    },
    "NeuralBandit.get_action": {"obs": Renamed("context")},
    "BanditEnv.step": {"k": Renamed("arm")},
    # Teams
    "MultiAgentRLAlgorithm": {
        "actor_networks": Renamed("actor_network"),
        "placeholder_value": Only(advice="Absent agents are left out of the losses."),
    },
    "MATD3": {"critic_network": _twin_critics},
    "IPPO": {"action_batch_size": Only(None, advice="Call `get_action` with fewer rows.")},
    "MultiAgentRLAlgorithm.preprocess_observation": {
        "group_ids": Only(None, advice="The result is by agent, and `groups` has the groups.")
    },
    "AsyncPettingZooVecEnv": {
        "copy": Only(True, advice="Observations are always new arrays."),
        "context": Only(None, "spawn", advice="Workers start afresh, as under spawn."),
    },
    # Blocks
    "Block": {
        "name": _label,
        "random_seed": Renamed("seed"),
        "output_activation": _output_activation,
    },
    "EvolvableMLP create_mlp": {"new_gelu": Only(False, advice="Use activation='GELU'.")},
    "create_mlp": {
        "noisy noise_std": Only(False, 0.1, 0.5, advice="Use EvolvableMLP(noisy=True).")
    },
    "EvolvableCNN": {
        "block_type sample_input": Only(
            "Conv2d", None, advice="Stack frames as channels, or pass your module as encoder_cls."
        )
    },
    "EvolvableLSTM": {"dropout": Only(0, 0.0, advice="Pass a torch LSTM within your own module.")},
    "EvolvableLSTM.forward": {"hidden_state": Only(None, advice="Use `unroll(x, state, starts)`.")},
    "EvolvableMultiInput": {
        "vector_space_mlp": _vector_space_mlp,
        "min_latent_dim max_latent_dim": _fixed_latent,
        "output_layernorm": Only(False, advice="Give it in cnn_config or mlp_config."),
    },
    "EvolvableModule.change_activation": {
        "output": Only(False, advice="Assign to `output_activation`.")
    },
    "MakeEvolvable": {
        "secondary_input_tensor": Only(None, advice=_BY_CRITIC),
        "rainbow support num_atoms": Only(False, None, 51, advice="Use RainbowQNetwork."),
        "min_cnn_hidden_layers max_cnn_hidden_layers": Only(
            1, 6, advice="The number of convolutions stays. In an EvolvableCNN it evolves."
        ),
        "accelerator": Only(None, advice="Give it to the agent."),
    },
    "MakeEvolvable.forward": {
        "xc": Only(None, advice=_BY_CRITIC),
        "q": Only(True, advice="Use RainbowQNetwork."),
    },
    "mutation": {"mutation_type": Renamed("kind")},
    "EvolvableNetwork": {"encoder_name": _label},
    "EvolvableNetwork.extract_features EvolvableNetwork.forward": {
        "hidden_state": Only(None, advice="PPO(recurrent=True) carries a state between steps.")
    },
    # Buffers, environments and loops
    "ReplayBuffer": {"dtype": Only("torch.float32", advice="Convert the samples instead.")},
    "ReplayBuffer.add": {"data": Renamed("batch")},
    "PrioritizedReplayBuffer.update_priorities": {"indices": Renamed("idxs")},
    "Transition": {
        "device": Only(None, "cpu", advice="`add` moves it to the buffer's device."),
        "names": Only(None, advice="It is a plain mapping of tensors, whose axes have no names."),
    },
    "RSNorm": {
        "epsilon": Only(1e-4, advice="The statistics begin with the first observations."),
        "norm_obs_keys": Only(None, advice="Normalise those keys in an environment's wrapper."),
    },
    "Skill.skill_reward": {"observation": Renamed("obs")},
    "obs_channels_to_first": {"observation": Renamed("obs")},
    "observation_space_channels_to_first": {"observation_space": Renamed("space")},
    "preprocess_observation": {
        "placeholder_value": Only(None, advice="Use numpy.nan_to_num on the observation first.")
    },
    "train_offline": {"remote": Only(False, advice="Call minari.download_dataset first.")},
    "train_on_policy": {
        "collect_rollouts_fn": Only(None, advice="Call it and `agent.learn()` in your own loop.")
    },
    # Language models
    "LLMAlgorithm": {
        "wrap": _language_wrap,
        "clip_coef": _ratio_bounds,
        "quantization_config": _quantization,
        "use_sequence_packing": Renamed("share_prompts"),
        "clone": Only(False, advice="Call `agent.clone()`."),
        "hf_generate_chunk_size fused_logprobs_chunk_rows fused_loss_chunk_rows": Only(
            None, advice=_CHUNKED
        ),
        "cast_logprobs_to_fp32": Only(True, advice="They are always computed in float32."),
        "activation_offload": Only(False, advice="Use gradient_checkpointing or pass_memory."),
        "lora_target_scope": Only(None, advice="Name the layers in lora_config's target_modules."),
        "observation_space action_space": Only(advice="Give model_name or actor_network."),
    },
    "PolicyGradient": {
        "use_memory_efficient_params": Only(
            False, advice="The trainer's weights stay on their device. Use vLLM's sleep_mode."
        ),
        "action_granularity": Renamed("advantage_granularity"),
        "importance_sampling_level": Only(None, "token", advice=_TOKEN_RATIO),
        "turn_ratio_pooling": Only("sum", advice=_TOKEN_RATIO),
    },
    "GRPO": {
        "advantage_granularity": Only(
            "auto", "trajectory", advice="LLMREINFORCE and LLMPPO give each turn an advantage."
        ),
        "whiten_advantages adv_clip_range": Only(False, None, advice=_GROUP_ADVANTAGE),
        "filter_zero_adv adv_filter_eps": Only(
            False, 0, 0.0, advice="With beta=0, groups of equal rewards are skipped anyway."
        ),
    },
    "GSPO": {"importance_sampling_level": Only(None, "trajectory", advice="Use GRPO.")},
    "LLMREINFORCE": {
        "advantage_granularity": Only("auto", "turn", advice="LLMPPO has advantages by token.")
    },
    "LLMPPO": {
        "turn_level_clip": Only(False, advice=_TOKEN_RATIO),
        "turn_value_reduction": Only(advice="A turn's value is read before its first token."),
        "whiten_advantages": Only(True, advice="To change that, override `advantages`."),
    },
    "ILQL": {
        "dataset mutation transition_weight clip_weight value_max value_min detach_v detach_q "
        "detach_pi double_q per_token exp_weights dm_margin cql_temp weight_decay": Only(
            advice=_OUR_ILQL
        )
    },
    "ILQL.score": {
        "tokens attn_mask state_idxs action_idxs prefix_embs prefix_attn_mask qv_kwargs beta "
        "remove_prefix_position_embs policy_kwargs target_kwargs exp_weights clip_weight "
        "logit_temp logit_top_k logit_top_p include_logits include_advantage action_mask": Only(
            advice=_OUR_ILQL
        )
    },
    "LLMAlgorithm.clone": {"wrap": _language_wrap},
    "LLMAlgorithm.get_action": {
        "obs": Renamed("prompts"),
        "repeat_prompts": Only(True, advice="Give each prompt once, or use `play(env)`."),
    },
    "PolicyGradient.learn": {
        "turn_ids": Only(None, advice="Turns follow from the gaps in the masks."),
        "sampling_logps": Only(None, advice="The agent remembers them from `get_action`."),
    },
    "SupervisedAlgorithm.learn": {"experiences": Renamed("batch")},
    "LLMAlgorithm.save_checkpoint": {
        "save_optimizer": _save_optimizer,
        "lora_only": Only(True, advice="`export_merged` writes the whole model."),
    },
    "LLMAlgorithm.load_checkpoint": {
        "overwrite_critic_adapter": Only(False, advice="The critic is a head, and is loaded too.")
    },
    "save_llm_checkpoint": {"checkpoint_path": Renamed("path")},
    "VLLMConfig": {
        "swap_space kv_cache_dtype": _engine_argument,
        "vllm_model_name_or_path lora_staging_dir": Only(
            None, advice="vLLM is given the trainer's own model and adapters."
        ),
        "strip_multimodal_towers": Only(False, advice="Use limit_mm_per_prompt in engine_args."),
        "stop_sequences": Only(None, advice="A turn ends at the tokenizer's end tokens."),
        "presence_penalty frequency_penalty": Only(
            0, 0.0, advice="Give the agent a repetition_penalty."
        ),
    },
    "ReasoningGym.step": {"completions": Renamed("completion_ids")},
    "TokenObservationWrapper": {
        "enable_sliding_window": Only(False, advice="An episode ends at max_model_len tokens.")
    },
    _FINETUNE: {
        "env_fn": _gym_factory,
        "wandb_project wandb_entity wandb_run_name": _wandb_option,
        "log_csv": Only(False, advice="`agilerl.train` writes every metric to its journal."),
        "max_wall_seconds": Only(None, advice="`agilerl.train` takes a budget of seconds."),
    },
}
