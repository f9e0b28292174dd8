"""Populations of LoRA adapters on one frozen language model.

Its public names answer to paths under `agilerl.`, which `plugin` lists.
"""
