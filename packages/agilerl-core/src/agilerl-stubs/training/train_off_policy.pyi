from agilerl.compat.training import train_off_policy as train_off_policy
