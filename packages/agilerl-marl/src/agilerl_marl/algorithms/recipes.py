"""A team's defaults in a run, from its spaces and the budget alone."""

from agilerl.plugin_api import Problem, Recipe


def on_policy(problem: Problem) -> Recipe:
    return Recipe({"anneal_lr": True, "standardise": not problem.images})


actor_critic = value_based = on_policy
