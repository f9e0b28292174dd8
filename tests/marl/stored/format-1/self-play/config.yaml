format: 1
algorithm:
  name: DQN
  rescale: null
  batch_size: 4
  learn_step: 0.5
  gamma: 0.99
  n_step: 1
  tau: 0.01
  lr: 0.001
  double: true
  eps_start: 1.0
  eps_end: 0.05
  eps_decay: 0.99
  eps_hold: 1.0
environment:
  name: classic/tictactoe-v3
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
      min: 0.98
      max: 0.997
      shrink_factor: 0.6
      grow_factor: 1.6
      dtype: float
      scale: horizon
    n_step:
      min: 1
      max: 10
      shrink_factor: 0.6
      grow_factor: 1.6
      dtype: int
      scale: log
    tau:
      min: 0.005
      max: 0.05
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    lr:
      min: 0.0007
      max: 0.005
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    eps_end:
      min: 0.02
      max: 0.2
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    eps_decay:
      min: 0.95
      max: 0.997
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: horizon
    eps_hold:
      min: 1.0
      max: 32.0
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
replay_buffer:
  max_size: 100
tournament_selection:
  tournament_size: 3
  elitism: true
  turnover: 0.25
reporters: {}
objects: {}
