"""The first step of each job, here or in TRL. Prints a JSON object. `trl_jobs.py` drives it."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

MODEL, GROUP, LIMIT = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 12
FACTS = [("The sky", "blue", "green"), ("Snow", "white", "warm"), ("A lemon", "sour", "a bird")]
FACTS += [("Oslo", "in Norway", "in Peru")]
Messages = list[dict[str, str]]


def said(role: str, text: str) -> Messages:
    return [{"role": role, "content": text}]


def asked(thing: str) -> Messages:
    return said("user", f"Describe: {thing}.")


def variety(completion_ids: Sequence[Sequence[int]], **columns: object) -> list[float]:
    return [sum(ids) % 5 / 4 for ids in completion_ids]


async def mentions(
    completions: Sequence[str | Messages], word: Sequence[str], **columns: object
) -> list[float | None]:
    texts = (c if isinstance(c, str) else c[0]["content"] for c in completions)
    return [
        None if w == "sour" else float(w in text) + len(text) / 50
        for text, w in zip(texts, word, strict=True)
    ]


@dataclass(frozen=True)
class Job:
    algorithm: str
    rows: Sequence[Mapping[str, object]]
    ours: Mapping[str, object] = field(default_factory=dict)


REWARDS = {"reward": [variety, mentions], "reward_weights": [1.0, 0.5]}
JOBS = {
    "sft-text": Job("SFT", [{"text": f"{a} is {b}."} for a, b, _ in FACTS]),
    "sft-completion": Job("SFT", [{"prompt": f"{a} is ", "completion": b} for a, b, _ in FACTS]),
    "sft-chat-completion": Job(
        "SFT", [{"prompt": asked(a), "completion": said("assistant", b)} for a, b, _ in FACTS]
    ),
    "sft-messages": Job(
        "SFT",
        [{"messages": asked(a) + said("assistant", b)} for a, b, _ in FACTS],
        {"assistant_only_loss": False},
    ),
    "dpo-plain": Job(
        "DPO",
        [{"prompt": f"{a} is", "chosen": f" {b}.", "rejected": f" {c}."} for a, b, c in FACTS],
    ),
    "dpo-implicit": Job(
        "DPO", [{"chosen": f"{a} is {b}.", "rejected": f"{a} is {c}."} for a, b, c in FACTS]
    ),
    "dpo-chat": Job(
        "DPO",
        [
            {"prompt": asked(a), "chosen": said("assistant", b), "rejected": said("assistant", c)}
            for a, b, c in FACTS
        ],
    ),
    "dpo-chat-implicit": Job(
        "DPO",
        [
            {"chosen": asked(a) + said("assistant", b), "rejected": asked(a) + said("assistant", c)}
            for a, b, c in FACTS
        ],
    ),
    "grpo-plain": Job("GRPO", [{"prompt": f"{a} is", "word": b} for a, b, _ in FACTS], REWARDS),
    "grpo-chat": Job("GRPO", [{"prompt": asked(a), "word": b} for a, b, _ in FACTS], REWARDS),
}


def ours(job: Job, file: str, out: str) -> dict[str, object]:
    import agilerl
    from agilerl_llm.algorithms.policy_gradient import PolicyGradient
    from agilerl_llm.algorithms.supervised import SupervisedAlgorithm

    kind: Any = PolicyGradient if job.algorithm == "GRPO" else SupervisedAlgorithm
    values = {"group_size": GROUP, "max_output_tokens": LIMIT, "loss_type": "dapo"}
    with mock.patch.object(kind, "update", autospec=True, side_effect=kind.update) as update:
        run = agilerl.train(
            *(job.algorithm, file),
            model=MODEL,
            model_config={"dtype": "float32"},
            lora=False,
            test=file,
            steps=len(job.rows),
            population=1,
            hyperparameters=values if job.algorithm == "GRPO" else {},
            settings={"training.evo_steps": len(job.rows)},
            seed=0,
            out=out,
            progress=False,
            **job.ours,  # type: ignore[arg-type]
        )
    samples, metrics = update.call_args.args[1].samples, run.journal[0]["members"][0]["metrics"]
    sequences = [[sample.tokens.tolist(), sample.scored.tolist()] for sample in samples]
    return {"sequences": sequences, **{key: metrics[key] for key in ("loss", "grad_norm")}}


def peer(job: Job, file: str, out: str, drawn: list[list[list[int]]]) -> dict[str, object]:
    import datasets
    import torch
    import trl

    rows = len(job.rows) * (GROUP if job.algorithm == "GRPO" else 1)
    settings: dict[str, object] = {"max_steps": 1, "per_device_train_batch_size": rows}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "bf16": False, "use_cpu": True}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    more, sequences = {}, []
    if job.algorithm == "GRPO":
        settings |= {"num_generations": GROUP, "max_completion_length": LIMIT}
        settings["reward_weights"], more["reward_funcs"] = (
            REWARDS["reward_weights"],
            REWARDS["reward"],
        )
    trainer = getattr(trl, f"{job.algorithm}Trainer")(
        model=MODEL,
        args=getattr(trl, f"{job.algorithm}Config")(out, **settings),
        train_dataset=datasets.load_dataset("json", data_files=file, split="train", cache_dir=out),
        **more,
    )

    def generate(
        input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: object
    ) -> torch.Tensor:
        left, whole = list(drawn), torch.full((rows, LIMIT), trainer.processing_class.pad_token_id)
        for row, ids, mask in zip(whole, input_ids, attention_mask, strict=True):
            prompt = ids[mask.bool()].tolist()
            tokens, scored = found = next(s for s in left if s[0][: s[1][0]] == prompt)
            left.remove(found)
            row[: len(scored)] = torch.tensor(tokens[scored[0] :])
        return torch.cat([input_ids, whole], 1)

    def compute_loss(
        model: object, inputs: Mapping[str, Any], *args: object, **kwargs: object
    ) -> object:
        if "prompt_ids" in inputs:
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            learned = torch.cat([0 * inputs["prompt_mask"], inputs["completion_mask"]], 1)
        else:
            ids, real = inputs["input_ids"], inputs["attention_mask"]
            learned = inputs["labels"] != -100 if "labels" in inputs else inputs["completion_mask"]
        for tokens, kept, marks in zip(ids, real.bool(), learned, strict=True):
            scored = marks[kept].nonzero()[:, 0]  # nothing predicts the first token
            sequences.append([tokens[kept].tolist(), scored[scored > 0].tolist()])
        return original(model, inputs, *args, **kwargs)

    original, trainer.compute_loss, trainer.model.generate = (
        trainer.compute_loss,
        compute_loss,
        generate,
    )
    trainer.train()
    first = trainer.state.log_history[0]
    return {"sequences": sequences, **{key: float(first[key]) for key in ("loss", "grad_norm")}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", choices=["ours", "trl"])
    parser.add_argument("--folder", type=Path)
    options, results = parser.parse_args(), {}
    for name, job in JOBS.items():
        file = str(options.folder / f"{name}.jsonl")
        with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as out:
            if options.side == "ours":
                results[name] = ours(job, file, out)
            else:
                drawn = json.loads((options.folder / "ours.json").read_text())[name]["sequences"]
                results[name] = peer(job, file, out, drawn)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
