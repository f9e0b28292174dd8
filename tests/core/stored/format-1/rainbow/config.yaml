format: 1
algorithm:
  name: RainbowDQN
  rescale: null
  batch_size: 8
  learn_step: 1.0
  gamma: 0.99
  n_step: 3
  tau: 0.01
  lr: 0.001
  double: true
  eps_start: 1.0
  eps_end: 0.01
  eps_decay: 0.99
  eps_hold: 1.0
  alpha: 0.5
  beta: 0.5
  prior_eps: 1.0e-06
  num_atoms: 3
  v_min: null
  v_max: null
  noise_std: 0.5
  combined_reward: false
environment:
  name: CartPole-v1
  num_envs: 2
  vectorization: sync
  config: {}
  wrappers: []
training:
  steps: 40
  evo_steps: 20
  pop_size: 2
  eval_steps: 20
  eval_episodes: 2
  score_episodes: 2
  learning_delay: 0
  seed: 0
  selection: tournament
  device: auto
  engine: plain
  threads: 1
network:
  latent_dim: 4
  head_config:
    hidden_size:
    - 4
    layer_norm: true
    max_hidden_layers: 1
    max_mlp_nodes: 16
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
      min: 0.005
      max: 0.1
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
  max_size: 400000
tournament_selection:
  tournament_size: 3
  elitism: true
  turnover: 0.25
reporters: {}
objects: {}
