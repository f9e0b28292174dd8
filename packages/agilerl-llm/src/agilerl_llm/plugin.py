"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

from agilerl.plugin_api import AlgorithmEntry, Entry, Option, hookimpl

REQUIRES_API = 2
_DATA = "environment.config"


def _backend(name: str, text: str) -> Option:
    return Option(name, f"network.{name}", text, data=True, exported=False)


_OPTIONS = (
    Option("model", "network.model", "A name on the Hugging Face hub, or a folder."),
    Option("tokenizer", "network.tokenizer", "The same, if it is not the model's."),
    Option("model_config", "network.model_config", "As in {dtype: bfloat16}.", data=True),
    _backend("use_liger_loss", "true takes Liger's losses."),
    Option("test", f"{_DATA}.test", "Held-out rows, if they are apart from the others."),
    Option("held_out", f"{_DATA}.held_out", "Else how many to hold out, or what share.", data=True),
    Option(
        "columns", f"{_DATA}.columns", "Its names: question=problem,answer=solution.", data=True
    ),
    Option("subset", f"{_DATA}.subset", "A hub dataset's configuration."),
    Option("template", f"{_DATA}.template", "Text with {question} in it, or a file.", data=True),
    Option("chat", f"{_DATA}.chat", "false leaves out the model's chat template.", data=True),
)
_REWARD = Option(
    "reward", f"{_DATA}.reward", "FILE.py:FUNCTION of (completion, answer, question).", lasting=True
)
_MAX_TURNS = Option(
    "max_turns", f"{_DATA}.max_turns", "Of an episode in an environment.", data=True, lasting=True
)
_SAMPLING = (
    _REWARD,
    _MAX_TURNS,
    _backend("use_vllm", "true generates with vLLM."),
    _backend("vllm_config", "As in {sleep_mode: true}."),
)
_ALGORITHM_MODULES = "grpo gspo cispo dpo sft ppo_llm reinforce_llm ilql bc_lm"
_PATHS = {
    **{f"algorithms.{module}": "compat.agents" for module in _ALGORITHM_MODULES.split()},
    "algorithms.core.LLMAlgorithm": "compat.agents:LLMAlgorithm",
    "llm_envs": "compat.gyms",
    "training.train_llm": "compat.train_llm",
    "utils.llm_utils": "compat.gyms",
    "utils.algo_utils.VLLMConfig": "backends.vllm:VLLMConfig",
    "utils.algo_utils.CosineLRScheduleConfig": "compat.agents:CosineLRScheduleConfig",
    "utils.utils.save_llm_checkpoint": "compat.agents:save_llm_checkpoint",
}


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    def entry(name: str, summary: str, *more: Option) -> AlgorithmEntry:
        return AlgorithmEntry(
            name,
            f"agilerl_llm.compat.agents:{name}",
            summary=summary,
            population="agilerl_llm.training.population:LanguagePopulation",
            task_loader="language",
            options=(*_OPTIONS, *more),
        )

    return [
        entry("GRPO", "A language model learns from rewards; also Dr. GRPO, DAPO", *_SAMPLING),
        entry("GSPO", "GRPO that clips whole completions", *_SAMPLING),
        entry("CISPO", "GRPO that caps the ratio and keeps every token", *_SAMPLING),
        entry("LLMPPO", "PPO for a language model, with a value head", *_SAMPLING),
        entry("LLMREINFORCE", "The same with no value head", *_SAMPLING),
        entry("DPO", "A language model learns from preferences"),
        entry("SFT", "A language model learns from examples"),
        entry("ILQL", "A language model learns from scored dialogues", _MAX_TURNS),
        entry("BC_LM", "A language model imitates dialogues", _MAX_TURNS),
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [Entry("language", "agilerl_llm.training.task:load_task")]


@hookimpl
def agilerl_exporters() -> list[Entry]:
    summary = "A folder for a language model with its adapter merged in."
    return [Entry("merged", "agilerl_llm.algorithms.base:export_merged", summary=summary)]


@hookimpl
def agilerl_import_paths() -> list[Entry]:
    return [Entry(f"agilerl.{path}", f"agilerl_llm.{home}") for path, home in _PATHS.items()]
