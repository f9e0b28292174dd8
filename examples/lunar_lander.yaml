# agilerl train examples/lunar_lander.yaml
algorithm:
  name: DQN
  batch_size: 128        # a value fixes a hyperparameter
  lr: [5e-4, 5e-3]       # a range searches it
environment:
  name: LunarLander-v3
  config: {enable_wind: true, wind_power: 5.0}
training:
  steps: 1e6
  target_score: 200
network:
  head_config: {hidden_size: [64], max_mlp_nodes: 128}
