from agilerl.compat.specs import MultiFrequencySelectionSpec as MultiFrequencySelectionSpec
from agilerl.compat.specs import MutationProbabilities as MutationProbabilities
from agilerl.compat.specs import MutationSpec as MutationSpec
from agilerl.compat.specs import NetworkMutationRanges as NetworkMutationRanges
from agilerl.compat.specs import RLHyperparameter as RLHyperparameter
from agilerl.compat.specs import TournamentSelectionSpec as TournamentSelectionSpec
