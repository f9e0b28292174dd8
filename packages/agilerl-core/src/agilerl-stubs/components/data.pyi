from agilerl.compat.buffers import Transition as Transition
