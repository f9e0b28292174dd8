format: 1
algorithm:
  name: SFT
  lr: 0.01
  batch_size: 8
  max_grad_norm: 1.0
  update_epochs: 1
  schedule_steps: null
  warmup_proportion: 0.0
  max_output_tokens: 6
  max_model_len: null
  use_separate_reference_adapter: false
  micro_batch_size_per_gpu: null
  gradient_checkpointing: null
  reduce_memory_peak: false
  share_prompts: true
environment:
  name: list
  vectorization: auto
  config:
    columns:
      prompt: messages
      target: messages
    held_out: 4
  wrappers: []
training:
  steps: 4
  evo_steps: 4
  pop_size: 1
  eval_episodes: 2
  score_episodes: 2
  learning_delay: 0
  seed: 0
  selection: tournament
  device: auto
  engine: auto
  threads: 1
network:
  r: 2
  target_modules:
  - q_proj
mutation:
  probabilities:
    no_mut: 0.0
    rl_hp_mut: 0.7
    arch_mut: 0.3
    params_mut: 0.0
    act_mut: 0.0
    new_layer: 0.2
  rl_hp_selection:
    batch_size:
      min: 4
      max: 32
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: int
      scale: log
  hyperparameter_share: 0.3
  redraw: 0.25
  mutation_sd: 0.1
  activation_selection:
  - ReLU
  - ELU
  - GELU
replay_buffer: {}
tournament_selection:
  tournament_size: 3
  elitism: true
  turnover: 0.25
reporters: {}
objects:
  task: list
  model: LlamaForCausalLM
  tokenizer: TokenizersBackend
plugins:
  SFT: agilerl-llm
