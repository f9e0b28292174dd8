from agilerl.compat.optimizers import OptimizerWrapper as OptimizerWrapper
