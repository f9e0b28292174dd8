from agilerl.compat.modules import create_mlp as create_mlp
from agilerl.compat.modules import get_activation as get_activation
from agilerl.compat.modules import layer_init as layer_init
from agilerl.compat.spaces import is_image_space as is_image_space
