from agilerl.compat.modules import DummyEvolvable as DummyEvolvable
