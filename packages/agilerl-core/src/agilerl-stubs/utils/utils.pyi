from agilerl.compat.factories import create_population as create_population
from agilerl.compat.factories import default_progress_bar as default_progress_bar
from agilerl.compat.factories import make_skill_vect_envs as make_skill_vect_envs
from agilerl.compat.factories import make_vect_envs as make_vect_envs
from agilerl.compat.factories import (
    observation_space_channels_to_first as observation_space_channels_to_first,
)
from agilerl.compat.factories import print_hyperparams as print_hyperparams
