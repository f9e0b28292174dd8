"""Teams of agents, and self-play, on PettingZoo.

Its public names answer to paths under `agilerl.`, which `plugin.py` lists.
"""
