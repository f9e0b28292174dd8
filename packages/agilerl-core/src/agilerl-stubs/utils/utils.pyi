from agilerl.compat.evolution import create_population as create_population
from agilerl.compat.evolution import save_population_checkpoint as save_population_checkpoint
from agilerl.compat.evolution import (
    tournament_selection_and_mutation as tournament_selection_and_mutation,
)
from agilerl.compat.progress import aggregate_metrics_across_gpus as aggregate_metrics_across_gpus
from agilerl.compat.progress import calculate_vectorized_scores as calculate_vectorized_scores
from agilerl.compat.progress import default_progress_bar as default_progress_bar
from agilerl.compat.progress import gather_tensor as gather_tensor
from agilerl.compat.progress import print_hyperparams as print_hyperparams
from agilerl.compat.progress import suppress_verbose_logging as suppress_verbose_logging
from agilerl.compat.vector_env import _check_box2d_available as _check_box2d_available
from agilerl.compat.vector_env import make_skill_vect_envs as make_skill_vect_envs
from agilerl.compat.vector_env import make_vect_envs as make_vect_envs
from agilerl.compat.vector_env import (
    observation_space_channels_to_first as observation_space_channels_to_first,
)
