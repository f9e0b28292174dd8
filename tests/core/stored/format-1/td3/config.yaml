format: 1
algorithm:
  name: TD3
  rescale: null
  batch_size: 8
  learn_step: 0.5
  gamma: 0.99
  n_step: 3
  tau: 0.02
  lr_actor: 0.001
  lr_critic: 0.002
  policy_freq: 2
  random_steps: 200
  share_encoders: null
  expl_noise: 0.15
  O_U_noise: false
  mean_noise: 0.0
  theta: 0.15
  dt: 1.0
  vect_noise_dim: 1
  policy_noise: 0.2
  noise_clip: 0.5
environment:
  name: Pendulum-v1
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
      max: 8
      shrink_factor: 0.6
      grow_factor: 1.6
      dtype: int
      scale: log
    tau:
      min: 0.01
      max: 0.1
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    lr_actor:
      min: 0.0003
      max: 0.002
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    lr_critic:
      min: 0.0007
      max: 0.005
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    expl_noise:
      min: 0.05
      max: 0.4
      shrink_factor: 0.6
      grow_factor: 1.6
      dtype: float
      scale: log
    O_U_noise:
      choices:
      - false
      - true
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
