"""A game of several turns, with the interface of GEM's environments."""

import random
import re


class GuessTheNumber:
    """A right guess earns 1. Three turns find seven of nine numbers with the hints, and three
    without them.
    """

    def __init__(self, high=9):
        self.high = high

    def reset(self, seed=None):
        self.secret = random.Random(seed).randint(1, self.high)
        return f"guess my number from 1 to {self.high}", {}

    def step(self, action):
        numbers = re.findall(r"\d+", action)
        if not numbers:
            return "say a number", 0.0, False, False, {}
        guess = int(numbers[-1])
        if guess == self.secret:
            return "right", 1.0, True, False, {}
        return "higher" if self.secret > guess else "lower", 0.0, False, False, {}


def logged_games(count, turns=3, skilled=0.2, plodding=0.0, seed=0):
    """Dialogues of mixed quality. Those shares of the players halve the range and count up from 1.
    The rest guess at random.
    """
    rng, game, rows = random.Random(seed), GuessTheNumber(), []
    for _ in range(count):
        told, _ = game.reset(rng.getrandbits(32))
        low, high, player, messages = 1, game.high, rng.random(), []
        for turn in range(turns):
            if player < skilled:
                guess = (low + high) // 2
            else:
                guess = turn + 1 if player < skilled + plodding else rng.randint(1, game.high)
            messages += [{"role": "user", "content": told}]
            messages += [{"role": "assistant", "content": str(guess)}]
            told, reward, over, _, _ = game.step(str(guess))
            low, high = (guess + 1, high) if told == "higher" else (low, guess - 1)
            if over:
                break
        rows.append({"messages": messages, "reward": reward})
    return rows
