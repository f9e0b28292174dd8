from agilerl.compat.buffers import Transition as Transition
from agilerl.compat.sampling import ReplayDataset as ReplayDataset
from agilerl.compat.spaces import to_torch_tensor as to_torch_tensor
