"""What to use in place of AgileRL's internals, and where the members that scripts use are found.

A key lists one or more names. `*` stands for all of a module's. This imports no heavy library.
"""

from agilerl.plugins.translation import Provided

_OWN_MODULE = "Pass any torch module as actor_network or encoder_cls."
_LANGUAGE_MODEL = "Language algorithms take a model of transformers, as model_name."
_TESTING = "agilerl.testing checks that an algorithm learns, on tasks with known answers."
_STATE = "`state_dict()` has all of an agent, and `clone()` copies it."
_ROLLOUT = "`learn` takes a loop's lists as they are, and `collect_rollouts` needs none."
_ENGINE = "Give the agent torch_compiler='default'. The training loops then compile its updates."
_PHASES = "An update is declared in `phases`, which a subclass may replace. `learn` runs it."
_PART_OF_A_TEAM = "A team takes and gives dicts by agent, and reads masks from the infos itself."
_MUTATIONS = "The bounds in the constructor limit mutations, and `Mutations` draws among them."
_BUILT = "The constructor builds the layers, and mutations change them in place."
_SYNCHRONOUS = "Use `reset`, `step`, `call` and `close`, which wait for the workers."

NAMES: dict[str, dict[str, str]] = {
    "algorithms.core.llm_ops": {"*": "Log-probabilities are always computed in chunks."},
    "algorithms.core.registry": {
        "MutationRegistry OptimizerConfig NetworkConfig": "Use `register_network_group`, "
        "`hp_config` and `get_policy()`."
    },
    "components.data": {"to_tensordict": "Transition and the buffers take dicts and tuples."},
    "components.rollout_buffer": {"*": _ROLLOUT},
    "components.segment_tree": {"*": "Use PrioritizedReplayBuffer."},
    "data.language_environment data.rl_data data.tokenizer data.torch_datasets utils.ilql_utils": {
        "*": "ILQL and BC_LM learn from an agilerl.llm_envs.DialogueGym."
    },
    "llm_envs": {
        "HuggingFaceGym IterablePromptBatchGym": "Use ReasoningGym, PreferenceGym or SFTGym.",
        "SyncMultiTurnVecEnv Trajectory TrajectoryBuffer": "Use `agent.play(MultiTurnGym(...))`.",
        "FormatRewardWrapper SearchTool": "`agilerl.train` takes tools and several rewards.",
    },
    "modules modules.base": {
        "EvolvableWrapper": "Hold the block in an EvolvableModule: its mutations come along."
    },
    "modules modules.custom_components": {
        "NoisyLinear": "Use EvolvableMLP(noisy=True).",
        "NewGELU": "Use torch.nn.GELU('tanh').",
    },
    "modules": {"EvolvableGPT EvolvableBERT": _LANGUAGE_MODEL},
    "modules.bert modules.gpt utils.ppo_value_head": {"*": _LANGUAGE_MODEL},
    "modules.configs": {"*": "Give encoder_config and head_config as dicts."},
    "networks.actors": {"EvolvableDistribution": "Use StochasticActor."},
    "networks.custom_modules": {"*": "Use RainbowQNetwork."},
    "rollouts rollouts.on_policy": {"collect_rollouts_llm": "Use `agent.play(MultiTurnGym(...))`."},
    "utils.algo_utils": {
        "add_placeholder_value apply_image_normalization maybe_add_batch_dim": "Use "
        "`agent.preprocess_observation`.",
        "chkpt_attribute_to_device module_checkpoint_dict module_checkpoint_multiagent "
        "module_checkpoint_single remove_compile_prefix recursive_check_module_attrs "
        "clone_llm": _STATE,
        "concatenate_experiences_into_batches concatenate_tensors experience_to_tensors "
        "flatten_experiences get_experiences_samples is_vectorized_experiences reshape_from_space "
        "stack_experiences vectorize_experiences_by_agent": f"Use numpy.stack. {_ROLLOUT}",
        "stack_and_pad_experiences": "`learn` takes the lists that `get_action` gives.",
        "concatenate_spaces": "Use gymnasium.spaces.flatten_space on a Tuple of them.",
        "create_warmup_cosine_scheduler": "Give the agent a CosineLRScheduleConfig.",
        "format_shared_critic_encoder get_deepest_head_config": "A team builds its critics from "
        "net_config.",
        "get_hidden_states_shape_from_model": "Use `agent.get_initial_hidden_state().shape`.",
        "is_peft_model": "Use isinstance(model, peft.PeftModel).",
        "isroutine": "Use inspect.isroutine.",
        "key_in_nested_dict": "Use `key in` on the inner dicts.",
        "remove_nested_files": "Use shutil.rmtree.",
        "share_encoder_parameters": "Give the agent share_encoders=True.",
    },
    "utils.cache": {"*": "Use functools.cache."},
    "utils.evolvable_networks": {
        "compile_model": _ENGINE,
        "config_from_dict get_default_encoder_config": "Give net_config as a dict. What it leaves "
        "out has a default.",
        "contains_moduledict get_module_dict": "Look for a ModuleDict in `module.modules()`.",
        "create_cnn create_resnet create_simba": "Use the blocks in agilerl.modules.",
        "get_batch_norm_layer get_conv_layer get_normalization get_pooling": "Use torch.nn's.",
        "init_weights_gaussian": "Use torch.nn.init.normal_.",
        "is_box_space_ndim is_vector_space": "Look at the space's `shape`.",
        "tuple_to_dict_obs tuple_to_dict_space": "Networks take Tuple spaces as they are.",
    },
    "utils.llm_packing": {"*": "Sequences are packed unless share_prompts is false."},
    "utils.llm_utils": {
        "create_model_from_name_or_path": "Give the agent model_name and model_config.",
        "gather_if_zero3 get_state_dict": "Use `save_checkpoint` or `export_merged`.",
        "masked_mean masked_var masked_whiten": "Compute it on `values[mask]`.",
    },
    "utils.log_utils": {"*": "Pass wb=True, or a reporter to `agilerl.train`."},
    "utils.minari_utils": {"*": "Give train_offline a minari_dataset_id."},
    "utils.probe_envs utils.probe_envs_ma": {"*": _TESTING},
    "utils.probe_envs_llm": {"*": "Any class with reset() and step(text) is an environment."},
    "utils.sampling_utils": {"*": "Give the agent temperature, top_k and top_p."},
    "utils.torch_utils": {"*": "Use torch's own functions, and Tensor.to."},
    "utils.utils": {
        "get_env_defined_actions": "`get_action(obs, infos)` applies them.",
        "init_wandb": "Call wandb.init, or pass wb=True to a training function.",
        "plot_population_score": "Plot each agent's `fitness`. `agilerl.train` writes a report.",
        "consolidate_mutations": "`Mutations` keeps the processes alike by itself.",
    },
    "vector.pz_async_vec_env": {
        "Observations _async_worker create_shared_memory get_placeholder_value process_transition "
        "write_to_shared_memory": "AsyncPettingZooVecEnv runs its own workers, and gives dicts."
    },
    "vector.pz_vec_env": {"*": "Use SyncPettingZooVecEnv, in agilerl.vector.pz_async_vec_env."},
    "wrappers.agent": {"AgentWrapper": "Subclass the algorithm, or wrap the environment."},
    "wrappers.pettingzoo_wrappers": {"*": "make_multi_agent_vect_envs resets by itself."},
}

MEMBERS: dict[str, dict[str, str | Provided]] = {
    "EvolvableAlgorithm": {
        "get_action_dim get_state_dim to_device": Provided("agilerl.compat.members"),
        "copy_attributes inspect_attributes": _STATE,
        "evolvable_attributes": "Use `networks()`.",
        "get_lr_names registry": "Use `hyperparameters()`, `hp_config` and `networks()`.",
        "mutation_hook register_mutation_hook register_network_group reinit_optimizers": "Targets "
        "and optimisers follow a mutation by themselves. To register networks of your own, "
        "subclass agilerl.algorithms.core.RLAlgorithm.",
        "optimizer actor_optimizer critic_optimizer": "Set `lr`, or `lr_actor` and `lr_critic`.",
        "recompile": _ENGINE,
    },
    "RLAlgorithm": {
        "action_dim action_low action_high agent get_policy unwrap_models wrap_models": Provided(
            "agilerl.compat.members"
        ),
        "update soft_update learn_individual evaluate_actions": _PHASES,
        "action_noise": "`get_action` adds it.",
        "share_encoder_parameters": "Give the agent share_encoders=True.",
        "create_rollout_buffer rollout_buffer": _ROLLOUT,
        "collect_rollouts": "Use agilerl.rollouts.collect_rollouts(agent, env).",
        "get_hidden_state_architecture": "Use `get_initial_hidden_state().shape`.",
        "build_rms normalize_observation update_statistics": "`get_action` and `learn` keep the "
        "statistics, and `preprocess_observation` applies them.",
    },
    "NeuralBandit": {"init_params": "`refit_confidence()` rebuilds the confidence."},
    "MultiAgentRLAlgorithm": {
        "get_group_id get_network_id has_grouped_agents possible_action_spaces "
        "possible_observation_spaces shared_agent_ids": Provided("agilerl_marl.compat.members"),
        "assemble_grouped_outputs assemble_shared_inputs disassemble_grouped_outputs "
        "extract_action_masks extract_agent_masks extract_inactive_agents process_infos "
        "stack_experiences": _PART_OF_A_TEAM,
        "build_net_config": "net_config may have an entry for each agent or prefix.",
        "get_setup": "`groups` shows which agents share networks.",
        "sum_shared_rewards": "Sum the rewards of each of `groups`.",
    },
    "LLMAlgorithm": {
        "get_action": "`act(text)` gives its answer.",
        "get_policy select_adapter use_adapter": "`actor` is a PeftModel with its own adapter.",
        "generation_config": "Set the agent's temperature, top_k and top_p.",
        "preprocess_observation": "The gym tokenizes the prompts.",
        "update_lr": "Set `lr`.",
        "unwrap_models wrap_models": "Leave it out. Every process selects and mutates alike.",
    },
    "ILQL": {
        "awac_loss clip_values copy_model_to_actor_target forward get_cql_loss get_dm_loss "
        "get_downstream_rs get_loss get_q_loss get_qvs get_scores get_v_loss get_weights "
        "hard_update initial_score prepare_inputs soft_update": "Use `learn` on a DialogueGym's "
        "batch, which returns the losses, and `act`."
    },
    "OptimizerWrapper": {
        "checkpoint_dict optimizer_cls_names": "Use `state_dict()` and `optimizer_cls`.",
        "items values": "It is one optimiser, also for a ModuleDict.",
    },
    "RLParameter": {"mutate": "Use `perturb(value, rng)`."},
    "HyperparameterConfig": {"names sample": "It is a mapping: use `list(hp_config)`."},
    "EvolvableModule": {
        "clone device get_init_dict get_mutation_methods layer_mutation_methods mutation_methods "
        "node_mutation_methods rng torch_modules": Provided("agilerl.compat.modules"),
        "disable_mutations filter_mutation_methods get_mutation_probs "
        "sample_mutation_method": _MUTATIONS,
        "activation change_activation": "This module has no activation to choose.",
        "last_mutation last_mutation_attr": "A mutation returns what it did. See `agent.mut` too.",
        "net_config cnn_init_dict mlp_init_dict init_dicts get_inner_init_dict": "Use `init_dict`.",
        "get_output_dense": "A block's last layer is `output`.",
        "init_weights_gaussian": "Use init_layers and output_vanish, or torch.nn.init.",
        "register_mutation_hook": "Override the mutation, or use the agent's hook.",
        "reset_noise": "A noisy MLP takes its noise as a second argument.",
        "recreate_network recreate_encoder build_networks build_feature_extractor create_cnn "
        "create_lstm create_mlp create_resnet calc_extracted_features_dim calc_max_kernel_sizes "
        "calc_stride_size_ranges detect_architecture shrink_preserve_parameters": _BUILT,
    },
    "EncoderHead": {"head_net output_activation": Provided("agilerl.compat.modules")},
    "EvolvableLSTM": {"hidden_state_architecture": "The state is [batch, state_size]."},
    "EvolvableMultiInput EvolvableNetwork": {
        "add_latent_node remove_latent_node": "They are mutations of an agent's actor or critic, "
        "and of the `body` of a built-in network."
    },
    "MakeEvolvable": {
        "add_mlp_layer add_mlp_node remove_mlp_layer remove_mlp_node add_cnn_channel "
        "remove_cnn_channel": "Leave mlp_ or cnn_ out of the name.",
        "add_cnn_layer remove_cnn_layer change_cnn_kernel": "An EvolvableCNN has these mutations.",
    },
    "EvolvableNetwork": {
        "encoder_config head_config": "Use `encoder.init_dict` and `head_net.init_dict`.",
        "build_network_head": "A subclass sets `head_net` in its constructor.",
        "initialize_hidden_state": "PPO(recurrent=True) carries a state between steps.",
    },
    "ReplayBuffer": {"storage": "Use `sample`, or `state_dict()` for all rows."},
    "MultiAgentReplayBuffer": {"stack_transitions": "`sample` gives stacked tensors."},
    "Sampler": {"tensordict_collate_fn": "A ReplayDataset gives whole batches, as dicts."},
    "SyncPettingZooVecEnv": {
        "call_async call_wait close_extras get_observations reset_async reset_wait step_async "
        "step_wait": _SYNCHRONOUS,
        "set_attr": "Give the environment a method that sets it, and `call` that.",
    },
    "Gym": {"create_collate_fn": "`reset` and `step` give padded batches."},
    "TokenObservationWrapper": {
        "build_model_prompt_fields get_debug_info get_episode_data": "For episodes to learn from, "
        "use `agent.play(MultiTurnGym(...))`."
    },
}
