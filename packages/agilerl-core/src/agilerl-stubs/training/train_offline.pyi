from agilerl.compat.training import train_offline as train_offline
