from agilerl.modules.converted import MakeEvolvable as MakeEvolvable
