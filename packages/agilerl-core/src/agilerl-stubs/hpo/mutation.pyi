from agilerl.compat.evolution import Mutations as Mutations
