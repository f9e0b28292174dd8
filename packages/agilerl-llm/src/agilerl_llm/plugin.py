"""What this plugin offers. Nothing heavy is imported until one of them is asked for."""

from agilerl.plugin_api import AlgorithmEntry, Entry, Option, hookimpl

REQUIRES_API = 2
_DATA = "environment.config"


def _backend(name: str, text: str, is_fixed: bool = False) -> Option:
    return Option(name, f"network.{name}", text, data=True, is_fixed=is_fixed, exported=False)


_OPTIONS = (
    Option("model", "network.model", "A name on the Hugging Face hub, or a folder."),
    Option("tokenizer", "network.tokenizer", "The same, if it is not the model's."),
    Option("model_config", "network.model_config", "As in {dtype: bfloat16}.", data=True),
    _backend("use_liger_loss", "true takes Liger's losses."),
    _backend("lora", "false trains all weights. Or LoRA's settings.", is_fixed=True),
    _backend("quantization", "4bit (QLoRA) or 8bit, through bitsandbytes.", is_fixed=True),
    _backend("fsdp", "true divides the model among the launched processes."),
    _backend("memory", "The GB that a process may take, if not all of its device's."),
    Option(
        "epochs",
        f"{_DATA}.epochs",
        "Passes over the data, in place of steps.",
        data=True,
        is_budget=True,
    ),
    Option("test", f"{_DATA}.test", "Held-out rows, if they are apart from the others."),
    Option("held_out", f"{_DATA}.held_out", "Else how many to hold out, or what share.", data=True),
    Option(
        "columns", f"{_DATA}.columns", "Its names: question=problem,answer=solution.", data=True
    ),
    Option("subset", f"{_DATA}.subset", "A hub dataset's configuration."),
    Option("template", f"{_DATA}.template", "Text with {question} in it, or a file.", data=True),
    Option("chat", f"{_DATA}.chat", "false leaves out the model's chat template.", data=True),
)


def _lasting(name: str, text: str) -> Option:
    return Option(name, f"{_DATA}.{name}", text, data=True, lasting=True)


_STREAMING = Option(
    "streaming", f"{_DATA}.streaming", "true reads the data as it is needed.", data=True
)
_TOOLS = _lasting("tools", "FILE.py:FUNCTION,... that the model may call.")
_SUPERVISED = (
    _STREAMING,
    _TOOLS,
    _lasting("assistant_only_loss", "false learns all of a conversation's tokens, as TRL does."),
)
_MAX_TURNS = _lasting("max_turns", "Of an episode in an environment, or with tools.")
_SAMPLING = (
    _lasting("reward", "FILE.py:FUNCTION, in our manner or TRL's, or a reward model; or several."),
    _lasting("reward_weights", "One for each reward, as in 1,0.5."),
    Option("max_reward", f"{_DATA}.max_reward", "It counts toward `accuracy`.", data=True),
    _lasting("environment_factory", "FILE.py:CLASS whose methods are tools, as in TRL."),
    _lasting("overlap", "false keeps slow rewards, tools and environments in the main thread."),
    _STREAMING,
    _TOOLS,
    _MAX_TURNS,
    _backend("use_vllm", "true generates with vLLM."),
    _backend("vllm_config", "As in {sleep_mode: true}."),
)
_ALGORITHM_MODULES = "grpo gspo cispo dpo sft ppo_llm reinforce_llm ilql bc_lm"
_PATHS = {
    **{f"algorithms.{module}": "compat.agents" for module in _ALGORITHM_MODULES.split()},
    "algorithms.core.LLMAlgorithm": "compat.agents:LLMAlgorithm",
    "algorithms.core.base.LLMAlgorithm": "compat.agents:LLMAlgorithm",
    "llm_envs": "compat.llm_envs",
    "training.train_llm": "compat.train_llm",
    "utils.llm_utils": "compat.llm_utils",
    "utils.algo_utils.VLLMConfig": "compat.agents:VLLMConfig",
    "utils.algo_utils.CosineLRScheduleConfig": "compat.agents:CosineLRScheduleConfig",
    "utils.utils.save_llm_checkpoint": "compat.agents:save_llm_checkpoint",
    "wrappers.llm_envs": "compat.llm_envs",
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
        entry("DPO", "A language model learns from preferences", *_SUPERVISED),
        entry("SFT", "A language model learns from examples", *_SUPERVISED),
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
