"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

from agilerl.plugin_api import AlgorithmEntry, Entry, Option, hookimpl

REQUIRES_API = 1
_DATA = "environment.config"
_OPTIONS = (
    Option("model", "network.model", "A name on the Hugging Face hub, or a folder."),
    Option("tokenizer", "network.tokenizer", "The same, if it is not the model's."),
    Option("model_config", "network.model_config", "As in {dtype: bfloat16}.", data=True),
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
_PATHS = {
    "algorithms.grpo": "_algorithms.grpo",
    "algorithms.gspo": "_algorithms.grpo",
    "algorithms.cispo": "_algorithms.grpo",
    "algorithms.dpo": "_algorithms.dpo",
    "algorithms.sft": "_algorithms.sft",
    "algorithms.core.LLMAlgorithm": "_algorithms._base:LLMAlgorithm",
    "llm_envs": "_data._gyms",
    "training.train_llm": "_training.train_llm",
    "utils.llm_utils": "_data._gyms",
    "utils.algo_utils.CosineLRScheduleConfig": "_algorithms._schedule:CosineLRScheduleConfig",
    "utils.utils.save_llm_checkpoint": "_algorithms._member:save_llm_checkpoint",
}


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    def entry(name: str, module: str, summary: str, *more: Option) -> AlgorithmEntry:
        return AlgorithmEntry(
            name,
            f"agilerl_llm._algorithms.{module}:{name}",
            summary=summary,
            population="agilerl_llm._training._population:LanguagePopulation",
            task_loader="language",
            options=(*_OPTIONS, *more),
        )

    return [
        entry("GRPO", "grpo", "A language model learns from rewards; also Dr. GRPO, DAPO", _REWARD),
        entry("GSPO", "grpo", "GRPO that clips whole completions", _REWARD),
        entry("CISPO", "grpo", "GRPO that caps the ratio and keeps every token", _REWARD),
        entry("DPO", "dpo", "A language model learns from preferences"),
        entry("SFT", "sft", "A language model learns from examples"),
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [Entry("language", "agilerl_llm._training._task:load_task")]


@hookimpl
def agilerl_exporters() -> list[Entry]:
    summary = "A folder for a language model with its adapter merged in."
    return [Entry("merged", "agilerl_llm._algorithms._member:export_merged", summary=summary)]


@hookimpl
def agilerl_import_paths() -> list[Entry]:
    return [Entry(f"agilerl.{path}", f"agilerl_llm.{own}") for path, own in _PATHS.items()]
