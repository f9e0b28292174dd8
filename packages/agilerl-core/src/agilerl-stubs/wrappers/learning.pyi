from agilerl.compat.wrappers import Skill as Skill
