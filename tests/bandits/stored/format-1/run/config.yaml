format: 1
algorithm:
  name: NeuralUCB
  rescale: null
  batch_size: 64
  learn_step: 2
  lr: 0.001
  reg: 0.001
  gamma: 1.0
  lamb: 1.0
  history_size: 10000
  shared_context: null
environment:
  name: table.csv
  vectorization: auto
  config:
    label: offer
    split_seed: 0
    fingerprint: crc32 1400633907
  wrappers: []
training:
  steps: 12
  evo_steps: 6
  pop_size: 2
  eval_episodes: 3
  score_episodes: 3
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
mutation:
  probabilities:
    no_mut: 0.0
    rl_hp_mut: 0.7
    arch_mut: 0.3
    params_mut: 0.0
    act_mut: 0.0
    new_layer: 0.2
  rl_hp_selection:
    lr:
      min: 0.0003
      max: 0.005
      shrink_factor: 0.5
      grow_factor: 2.0
      dtype: float
      scale: log
    reg:
      min: 0.0001
      max: 0.01
      shrink_factor: 0.4
      grow_factor: 2.5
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
  max_size: 100000
tournament_selection:
  tournament_size: 3
  elitism: true
  turnover: 0.25
reporters: {}
objects: {}
plugins:
  NeuralUCB: agilerl-bandits
