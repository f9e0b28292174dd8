"""All that the core knows of the project's other distributions: which extra offers which name."""

import importlib.util
from types import ModuleType

from agilerl.errors import MissingPluginError

_ALGORITHMS = {
    "llm": "GRPO GSPO CISPO DPO SFT LLMPPO LLMREINFORCE ILQL BC_LM",
    "marl": "MADDPG MATD3 IPPO MAPPO",
    "bandits": "NeuralUCB NeuralTS",
}
_MODULES = {
    "llm": "algorithms.grpo algorithms.gspo algorithms.cispo algorithms.dpo algorithms.sft "
    "algorithms.ppo_llm algorithms.reinforce_llm algorithms.ilql algorithms.bc_lm llm_envs "
    "utils.llm_utils training.train_llm",
    "marl": "algorithms.maddpg algorithms.matd3 algorithms.ippo algorithms.mappo vector "
    "self_play "
    "components.multi_agent_replay_buffer training.train_multi_agent_off_policy "
    "training.train_multi_agent_on_policy",
    "bandits": "algorithms.neural_ucb_bandit algorithms.neural_ts_bandit training.train_bandits",
}
_ATTRIBUTES = {
    "llm": "algorithms.core.LLMAlgorithm utils.algo_utils.CosineLRScheduleConfig "
    "utils.algo_utils.VLLMConfig utils.utils.save_llm_checkpoint",
    "marl": "algorithms.core.MultiAgentRLAlgorithm utils.utils.make_multi_agent_vect_envs",
    "bandits": "wrappers.learning.BanditEnv",
}

ALGORITHM_EXTRAS = {name: extra for extra, names in _ALGORITHMS.items() for name in names.split()}
PATH_EXTRAS = {
    f"agilerl.{name}": extra
    for table in (_MODULES, _ATTRIBUTES)
    for extra, names in table.items()
    for name in names.split()
}


def import_extra(module: str, what: str, extra: str) -> ModuleType:
    """Import a library that `what` needs, or name the extra that has it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise missing_extra(what, extra)
    return importlib.import_module(module)


def missing_extra(what: str, extra: str) -> MissingPluginError:
    from agilerl.plugins.flags import is_installed  # too slow for `import agilerl`

    if is_installed(f"agilerl-{extra}"):
        return MissingPluginError(f"This release of agilerl-{extra} does not offer {what}.")
    return MissingPluginError(
        f"{what} needs the agilerl[{extra}] extra, which is not installed. From a checkout of "
        f'agilerl that offers it, run: pip install ".[{extra}]"'
    )
