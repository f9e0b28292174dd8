from agilerl.compat.trainer import LocalTrainer as LocalTrainer
