from agilerl.compat.evolution import create_population as create_population
from agilerl.compat.progress import default_progress_bar as default_progress_bar
from agilerl.compat.progress import print_hyperparams as print_hyperparams
from agilerl.compat.vector_env import make_skill_vect_envs as make_skill_vect_envs
from agilerl.compat.vector_env import make_vect_envs as make_vect_envs
from agilerl.compat.vector_env import (
    observation_space_channels_to_first as observation_space_channels_to_first,
)
