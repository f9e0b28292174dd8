from agilerl.compat.specs import BanditEnvSpec as BanditEnvSpec
from agilerl.compat.specs import GymEnvSpec as GymEnvSpec
from agilerl.compat.specs import LLMEnvSpec as LLMEnvSpec
from agilerl.compat.specs import LLMEnvType as LLMEnvType
from agilerl.compat.specs import OfflineEnvSpec as OfflineEnvSpec
from agilerl.compat.specs import PzEnvSpec as PzEnvSpec
