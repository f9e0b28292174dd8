from agilerl.compat.training import train_on_policy as train_on_policy
