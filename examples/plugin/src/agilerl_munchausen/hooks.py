"""What this plugin offers. Every `agilerl` command imports it, so it imports nothing heavy."""

from agilerl.plugin_api import AlgorithmEntry, Entry, hookimpl

REQUIRES_API = 2


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    target = "agilerl_munchausen.algorithm:MunchausenDQN"
    return [AlgorithmEntry("MunchausenDQN", target, summary="Soft DQN that rewards its own habits")]


@hookimpl
def agilerl_mutations() -> list[Entry]:
    return [Entry("shrink_perturb", "agilerl_munchausen.evolution:shrink_and_perturb")]


@hookimpl
def agilerl_selections() -> list[Entry]:
    return [Entry("truncation", "agilerl_munchausen.evolution:Truncation")]
