from agilerl.compat.networks import ContinuousQNetwork as ContinuousQNetwork
from agilerl.compat.networks import QNetwork as QNetwork
from agilerl.compat.networks import RainbowQNetwork as RainbowQNetwork
