from agilerl.compat.buffers import MultiStepReplayBuffer as MultiStepReplayBuffer
from agilerl.compat.buffers import PrioritizedReplayBuffer as PrioritizedReplayBuffer
from agilerl.compat.buffers import ReplayBuffer as ReplayBuffer
