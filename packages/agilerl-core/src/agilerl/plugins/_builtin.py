"""The core's own plugin, found through the same entry point as any other."""

from agilerl.plugins._hooks import AlgorithmEntry, Entry, hookimpl


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    summary = "Double deep Q-learning with n-step returns and action masks"
    return [AlgorithmEntry("DQN", "agilerl.algorithms.dqn:DQN", summary=summary)]


@hookimpl
def agilerl_mutations() -> list[Entry]:
    return [
        Entry("rl_hp_mut", "agilerl.hpo._mutations:mutate_hyperparameters"),
        Entry("arch_mut", "agilerl.hpo._mutations:mutate_architecture"),
        Entry("act_mut", "agilerl.hpo._mutations:mutate_activation"),
        Entry("params_mut", "agilerl.hpo._mutations:mutate_weights"),
    ]


@hookimpl
def agilerl_selections() -> list[Entry]:
    return [
        Entry("tournament", "agilerl.hpo._selection:Tournament"),
        Entry("none", "agilerl.hpo._selection:KeepAll"),
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [Entry("gymnasium", "agilerl.envs._tasks:load_task")]


@hookimpl
def agilerl_reporters() -> list[Entry]:
    return [Entry("wandb", "agilerl.report._wandb:WandbReporter", needs=("wandb",))]
