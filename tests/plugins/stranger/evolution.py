from collections import Counter

from agilerl.protocols import DRAW_MUTATION, Proposal


def widen(agent, rng, settings):
    encoder = agent.networks()["actor"].encoder
    return encoder.add_node(seed=int(rng.integers(2**31)))


class Seniority:
    """A mutated copy of the member that has led most often replaces the least fit of the rest."""

    def __init__(self):
        self.leads = Counter()

    def propose(self, history, members, rng):
        ranked = sorted(range(len(members)), key=lambda i: -history[-1].members[i].fitness)
        self.leads[members[ranked[0]].index] += 1
        senior = max(ranked, key=lambda i: self.leads[members[i].index])
        ranked.remove(senior)
        return [*map(Proposal, [senior, *ranked[:-1]]), Proposal(senior, mutation=DRAW_MUTATION)]
