format: 1
algorithm:
  name: MATD3
  rescale: null
  batch_size: 4
  learn_step: 0.5
  gamma: 0.95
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
  share_policies: false
  temperature: 0.4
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
    temperature:
      min: 0.25
      max: 0.7
      shrink_factor: 0.75
      grow_factor: 1.33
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
