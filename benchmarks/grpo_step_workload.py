"""Timed steps of GRPO, SFT or DPO, here or in TRL, or our members' memory. Prints JSON.

Each side imports its library only when it runs, so the same file runs in either's environment.
`grpo_step.py` drives it.
"""

import argparse
import contextlib
import gc
import itertools
import json
import random
import resource
import sys
import tempfile
import time
import zlib
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP = 2, 8
LEARNING_RATE = 1e-5
WORDS = "apples books coins doors eggs flowers games horses keys letters maps nuts".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    """With the chat template."""
    min_tokens: int
    max_tokens: int


WORKLOADS = {"short": Workload(45, 0, 16), "long": Workload(256, 128, 128)}
SUPERVISED = {"sft": 8, "dpo": 4}
"""The rows in a step. Their prompts and responses each have from 16 to 192 words."""

_KINDS: dict[str, dict[str, Any]] = {
    "batch": {"gradient_checkpointing": False},
    "static": {"gradient_checkpointing": False, "cache_implementation": "static"},
    "checkpointed": {},
}
_TYPES: dict[str, dict[str, Any]] = {"": {}, "-bf16": {"model_init_kwargs": {"dtype": "bfloat16"}}}
SET_UPS: dict[str, dict[str, Any]] = {"default": {}} | {
    f"{kind}-{size}{suffix}": settings | dtype | {"per_device_train_batch_size": size}
    for kind, settings in _KINDS.items()
    for size in (1, 2, 4, 8, 16)
    for suffix, dtype in _TYPES.items()
}
"""The peer's, in float32 unless named. The number is the rows in one forward and backward pass."""
OURS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-float32": {"model_config": {"dtype": "float32"}},
}


@dataclass
class Record:
    """What each step did, as the trainer reports it."""

    seconds: list[float] = field(default_factory=list)
    completion_tokens: list[int] = field(default_factory=list)
    started: float = 0

    def start(self) -> None:
        self.started = time.perf_counter()

    def lap(self) -> None:
        previous = self.started
        self.start()
        self.seconds.append(self.started - previous)


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def questions(tokenizer: Any, workload: Workload, count: int) -> list[str]:
    """Neighbours differ from the first word on, so they share only the template's preamble."""
    found = []
    for index in range(count):
        draw, words = random.Random(index), [WORDS[index % len(WORDS)]]
        while True:
            question = f"{' '.join(words)}. Write a story about these."
            ids = tokenizer.apply_chat_template(
                chat(question), add_generation_prompt=True, return_dict=True
            )["input_ids"]
            if len(ids) >= workload.prompt_tokens:
                break
            words.append(draw.choice(WORDS))
        found.append(question)
    return found


_position = itertools.count()


def reward(completion: str, *_: object) -> float:
    """Differs even between equal completions, so that no group can be skipped."""
    return zlib.crc32(f"{next(_position)} {completion}".encode()) / 2**32


def lora() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def our_agent(model: str, workload: Workload, steps: int, **settings: Any) -> tuple[Any, Any]:
    """A GRPO agent, and an environment with fresh prompts for this many steps."""
    from agilerl.algorithms import GRPO
    from agilerl.llm_envs import ReasoningGym  # type: ignore[import-not-found]

    agent = GRPO(
        model_name=model,
        lora_config=lora(),
        lr=LEARNING_RATE,
        batch_size=PROMPTS * GROUP,
        group_size=GROUP,
        max_output_tokens=workload.max_tokens,
        min_output_tokens=workload.min_tokens,
        temperature=1.0,
        beta=0.0,
        loss_type="grpo",
        device="cpu",
        seed=0,
        **settings,
    )
    tokenizer = load_tokenizer(model)
    asked = questions(tokenizer, workload, PROMPTS * steps)
    rows = [{"question": question, "answer": ""} for question in asked]
    return agent, ReasoningGym(rows, rows, tokenizer, reward, None, data_batch_size_per_gpu=PROMPTS)


def our_step(agent: Any, env: Any, prompts: Any) -> tuple[Any, int]:
    """The next prompts, and the number of tokens generated."""
    ids, masks = agent.get_action(prompts)
    prompts, rewards = env.step(ids)
    agent.learn((ids, masks, rewards))
    return prompts, sum(int(mask.sum()) for mask in masks)


def ours(model: str, workload: Workload, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    agent, env = our_agent(model, workload, steps, **settings)
    record = Record()
    record.start()
    prompts = env.reset()
    for _ in range(steps):
        prompts, tokens = our_step(agent, env, prompts)
        record.lap()
        record.completion_tokens.append(tokens)
    return describe(record, agent.actor)


def steady_memory(model: str, members: int) -> dict[str, Any]:
    """The RSS after each member has joined and learned."""
    import psutil

    first, env = our_agent(model, WORKLOADS["short"], 1 + members)
    # One step more, so that the allocator's own growth is not charged to the second member.
    prompts, _ = our_step(first, env, env.reset())
    population, sizes = [], []
    for index in range(members):
        population.append(first.clone(index) if index else first)
        prompts, _ = our_step(population[-1], env, prompts)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return {"rss_bytes": sizes, "adapter_bytes": adapter_bytes(first.actor)}


def whole_run(model: str, algorithm: str, members: int) -> dict[str, Any]:
    """Two generations of one batch for each member. Ranks stay equal."""
    from agilerl import train

    workload = WORKLOADS["short"]
    asked = questions(load_tokenizer(model), workload, 12)
    options: dict[str, Any]
    if algorithm == "SFT":
        rows = [{"prompt": question, "target": question} for question in asked]
        options = {"hyperparameters": {"batch_size": PROMPTS}}
    else:
        rows = [{"question": question, "answer": ""} for question in asked]
        fixed = {"batch_size": PROMPTS * GROUP, "max_output_tokens": workload.max_tokens}
        options = {"hyperparameters": fixed | {"group_size": GROUP}, "reward": reward}
    settings = {
        "training.evo_steps": PROMPTS,
        "training.eval_episodes": 2,
        "training.score_episodes": 2,
        "mutation.probabilities.rl_hp_mut": 1,
    }
    with tempfile.TemporaryDirectory() as out:
        done = train(
            algorithm,
            rows,
            model=model,
            held_out=4,
            steps=2 * members * PROMPTS,
            population=members,
            seed=0,
            out=out,
            device="cpu",
            progress=False,
            settings=settings,
            **options,
        )
    return {"updates": done.updates}


_COMMON: dict[str, Any] = {
    "learning_rate": LEARNING_RATE,
    "model_init_kwargs": {"dtype": "float32"},
    "bf16": False,
    "use_cpu": True,
    "seed": 0,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


def clock(record: Record) -> object:
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            record.start()

        def on_step_end(self, *_: object, **__: object) -> None:
            record.lap()

    return Clock()


def peer(model: str, workload: Workload, steps: int, overrides: dict[str, Any]) -> dict[str, Any]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    record, tokenizer = Record(), load_tokenizer(model)

    def rewards(completions: Any, completion_ids: list[list[int]], **_: object) -> list[float]:
        record.completion_tokens.append(sum(map(len, completion_ids)))
        return [reward(messages[0]["content"]) for messages in completions]

    settings: dict[str, Any] = {
        "per_device_train_batch_size": PROMPTS * GROUP,
        "num_generations": GROUP,
        "max_completion_length": workload.max_tokens,
        "generation_kwargs": {"min_new_tokens": workload.min_tokens or None},
        "loss_type": "grpo",
        "beta": 0.0,
        "temperature": 1.0,
        "max_steps": steps,
        "shuffle_dataset": False,
        **_COMMON,
        **overrides,
    }
    micro_batches = PROMPTS * GROUP // settings["per_device_train_batch_size"]
    asked = questions(tokenizer, workload, PROMPTS * steps)
    with tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            model,
            rewards,
            GRPOConfig(out, gradient_accumulation_steps=micro_batches, **settings),
            Dataset.from_list([{"prompt": chat(question)} for question in asked]),
            callbacks=[clock(record)],
            peft_config=lora(),
        )
        trainer.train()
    return describe(record, trainer.model) | {"version": version("trl")}


def supervised_rows(workload: str) -> list[dict[str, object]]:
    draw = random.Random(0)

    def said(role: str) -> list[dict[str, str]]:
        words = draw.choices(WORDS, k=round(16 * 12 ** draw.random()))
        return [{"role": role, "content": " ".join(words)}]

    columns = ("completion",) if workload == "sft" else ("chosen", "rejected")
    return [
        {"prompt": said("user")} | {column: said("assistant") for column in columns}
        for _ in range(SUPERVISED[workload])
    ]


def our_supervised(
    model: str, workload: str, steps: int, settings: dict[str, Any]
) -> dict[str, Any]:
    from agilerl import algorithms, llm_envs

    kind, gym = (
        (algorithms.SFT, llm_envs.SFTGym)
        if workload == "sft"
        else (algorithms.DPO, llm_envs.PreferenceGym)
    )
    size, rows, record = SUPERVISED[workload], supervised_rows(workload), Record()
    agent = kind(
        model_name=model, lora_config=lora(), lr=LEARNING_RATE, batch_size=size, **settings
    )
    env = gym(rows, rows, load_tokenizer(model), size, chat=True)
    record.start()
    for _ in range(steps):
        agent.learn(env.step())
        agent.backbone.logprob_cache.clear()  # as if the rows were new
        record.lap()
    return describe(record, agent.actor)


def peer_supervised(
    model: str, workload: str, steps: int, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Its packing needs flash attention to keep rows apart, and so a GPU."""
    import trl
    from datasets import Dataset

    size, record, name = SUPERVISED[workload], Record(), workload.upper()
    settings = _COMMON | {"per_device_train_batch_size": size, "max_steps": steps} | overrides
    settings["gradient_accumulation_steps"] = size // settings["per_device_train_batch_size"]
    with tempfile.TemporaryDirectory() as out:
        trainer = getattr(trl, f"{name}Trainer")(
            model,
            args=getattr(trl, f"{name}Config")(out, **settings),
            train_dataset=Dataset.from_list(supervised_rows(workload)),
            callbacks=[clock(record)],
            peft_config=lora(),
        )
        trainer.train()
    return describe(record, trainer.model) | {"version": version("trl")}


def describe(record: Record, model: Any) -> dict[str, Any]:
    return {
        "seconds": record.seconds,
        "completion_tokens": record.completion_tokens,
        "dtypes": sorted({str(weight.dtype) for weight in model.parameters()}),
        "adapter_bytes": adapter_bytes(model),
    }


def adapter_bytes(model: Any) -> int:
    return sum(weight.nbytes for name, weight in model.named_parameters() if "lora_" in name)


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run(options: argparse.Namespace) -> dict[str, Any]:
    if options.workload == "members":
        return steady_memory(options.model, options.members)
    side = options.side
    if options.workload in SUPERVISED:
        job = options.model, options.workload, options.steps
        return (
            our_supervised(*job, OURS[side])
            if side in OURS
            else peer_supervised(*job, SET_UPS[side])
        )
    if options.workload not in WORKLOADS:
        return whole_run(options.model, options.workload, options.members)
    work = options.model, WORKLOADS[options.workload], options.steps
    return ours(*work, OURS[side]) if side in OURS else peer(*work, SET_UPS[side])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload", required=True, choices=[*WORKLOADS, *SUPERVISED, "members", "SFT", "GRPO"]
    )
    parser.add_argument("--side", default="ours", choices=[*OURS, *SET_UPS])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--members", type=int, default=1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    if options.threads:
        torch.set_num_threads(options.threads)
    with contextlib.redirect_stdout(sys.stderr):
        result = run(options)
    process = {"peak_bytes": peak_bytes(), "threads": torch.get_num_threads()}
    print(json.dumps(result | process | {"torch": version("torch")}))


if __name__ == "__main__":
    main()
