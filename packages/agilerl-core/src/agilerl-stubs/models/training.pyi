from agilerl.compat.specs import NStepBufferArgs as NStepBufferArgs
from agilerl.compat.specs import PerBufferArgs as PerBufferArgs
from agilerl.compat.specs import ReplayBufferSpec as ReplayBufferSpec
from agilerl.compat.specs import TrainingSpec as TrainingSpec
