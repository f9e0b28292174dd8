import inspect

from agilerl.plugin_api import ON_POLICY, AlgorithmEntry, Entry, hookimpl
from careless import algorithms, evolution


def own(module):
    return {
        k: v for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
    }


@hookimpl
def agilerl_algorithms():
    for name, kind in own(algorithms).items():
        if inspect.isclass(kind):
            on_policy = issubclass(kind, algorithms.Sarsa) and name != "Misfiled"
            population = ON_POLICY if on_policy else AlgorithmEntry.population
            yield AlgorithmEntry(name, f"careless.algorithms:{name}", population=population)


@hookimpl
def agilerl_mutations():
    names = [name for name, value in own(evolution).items() if inspect.isfunction(value)]
    return [Entry(name, f"careless.evolution:{name}") for name in names]


@hookimpl
def agilerl_selections():
    names = [name for name, value in own(evolution).items() if inspect.isclass(value)]
    return [Entry(name, f"careless.evolution:{name}") for name in names]
