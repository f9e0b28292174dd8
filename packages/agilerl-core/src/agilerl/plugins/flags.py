from agilerl.plugins.extras import get_extra_dependencies as get_extra_dependencies
from agilerl.plugins.extras import read_flag

read = read_flag
