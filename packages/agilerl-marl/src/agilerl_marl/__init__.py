"""Teams of agents, and self-play, on PettingZoo.

Its public names answer to paths under `agilerl.`, which `_plugin` lists.
"""
