"""Making environments, stepping them as a `VecEnv`, and encoding their spaces.

Start at `vec`. Worker processes import everything here but `encoding`, `envpool`, `vectorize` and
`video`, so the other modules must not import torch.
"""
