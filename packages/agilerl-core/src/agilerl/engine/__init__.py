"""Runs a population's updates from one definition of the loss: plain, stacked or compiled."""
