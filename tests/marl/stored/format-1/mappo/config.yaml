format: 1
algorithm:
  name: MAPPO
  rescale: null
  batch_size: 4
  learn_step: 1024
  update_epochs: 10
  gamma: 0.95
  gae_lambda: 0.95
  target_kl: null
  num_envs: 1
  action_std_init: -0.5
  share_encoders: null
  recurrent: false
  max_seq_len: 8
  lr: 0.001
  clip_coef: 0.2
  ent_coef: 0.003
  vf_coef: 0.5
  max_grad_norm: 0.5
  share_policies: true
environment:
  name: mpe2.simple_speaker_listener_v4
  num_envs: 2
  vectorization: sync
  config: {}
  wrappers: []
training:
  steps: 12
  evo_steps: 12
  pop_size: 1
  eval_steps: 5
  eval_episodes: 1
  score_episodes: 1
  learning_delay: 0
  seed: 0
  selection: tournament
  device: cpu
  engine: plain
  threads: 1
network:
  latent_dim: 4
  encoder_config:
    hidden_size: []
  head_config:
    hidden_size: []
mutation:
  probabilities:
    no_mut: 0.0
    rl_hp_mut: 0.7
    arch_mut: 0.3
    params_mut: 0.0
    act_mut: 0.0
    new_layer: 0.2
  rl_hp_selection:
    gamma:
      min: 0.9
      max: 0.99
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: horizon
    gae_lambda:
      min: 0.85
      max: 0.98
      shrink_factor: 0.6
      grow_factor: 1.6
      dtype: float
      scale: horizon
    lr:
      min: 0.0002
      max: 0.002
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    clip_coef:
      min: 0.1
      max: 0.3
      shrink_factor: 0.75
      grow_factor: 1.33
      dtype: float
      scale: log
    ent_coef:
      min: 0.001
      max: 0.03
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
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
objects: {}
