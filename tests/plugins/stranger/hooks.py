from agilerl.plugin_api import ON_POLICY, AlgorithmEntry, Entry, TaskEntry, hookimpl

REQUIRES_API = 2


@hookimpl
def agilerl_algorithms():
    return [AlgorithmEntry("Sarsa", "stranger.algorithm:Sarsa", population=ON_POLICY)]


@hookimpl
def agilerl_import_paths():
    return [Entry("agilerl.modules.Gated", "stranger.block:Gated")]


@hookimpl
def agilerl_mutations():
    return [Entry("widen", "stranger.evolution:widen")]


@hookimpl
def agilerl_selections():
    return [Entry("seniority", "stranger.evolution:Seniority")]


@hookimpl
def agilerl_task_loaders():
    def claims(task):
        return isinstance(task, str) and task.startswith("corridor/")

    return [TaskEntry("corridor", "stranger.corridor:load", claims=claims, population="")]
