"""The loss and gradients of one update in TRL's trainers, for each case in a folder.

`trl_losses.py` writes the folder, and runs this in TRL's environment.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

COMMON = {
    "learning_rate": 0.0,
    "max_grad_norm": 0.0,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


def load_policy(folder: Path) -> Any:
    """The trainers take the adapter that they start from as the reference."""
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    return PeftModel.from_pretrained(base, folder / "reference", is_trainable=True)


def become(model: Any, adapter: Path) -> None:
    set_peft_model_state_dict(model, load_peft_weights(str(adapter), device="cpu"))


def gradients(model: Any) -> dict[str, torch.Tensor]:
    return {
        name.replace(".default", ""): weight.grad.clone()
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


class Script(TrainerCallback):
    """Gives each step its own adapter, and keeps the gradients of the last."""

    def __init__(self, model: Any, adapters: list[Path]) -> None:
        self.model, self.adapters = model, iter(adapters)
        self.gradients: dict[str, torch.Tensor] = {}

    def on_step_begin(self, *_: object, **__: object) -> None:
        become(self.model, next(self.adapters))

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.gradients = gradients(self.model)


def policy_gradient(case: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Two iterations on given completions: the old policy's, and then the current one's."""
    from trl import GRPOTrainer

    class Watched(GRPOTrainer):
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            self.advantages = inputs["advantages"]
            return super().compute_loss(model, inputs, *args, **kwargs)

    rollout = {name: case[name] for name in ("prompt_ids", "completion_ids")} | {"logprobs": None}
    settings = {
        "num_iterations": 2,
        "shuffle_dataset": False,
        "per_device_train_batch_size": len(case["rewards"]),
    }
    parts = {
        "reward_funcs": lambda **_: case["rewards"],
        "rollout_func": lambda *_: dict(rollout),
    }
    return Watched, settings, parts


def update(folder: Path, case: dict[str, Any]) -> dict[str, Any]:
    import trl

    kind = case["trainer"]
    if kind == "GRPO":
        adapters = ["old", "current"]
        make, settings, parts = policy_gradient(case)
    else:
        adapters = ["current"]
        make, parts = getattr(trl, f"{kind}Trainer"), {}
        settings = {"per_device_train_batch_size": len(case["rows"])}
    model = load_policy(folder)
    script = Script(model, [folder / name for name in adapters])
    trainer = make(
        model,
        args=getattr(trl, f"{kind}Config")(
            str(folder / "out"), max_steps=len(adapters), **COMMON, **settings, **case["settings"]
        ),
        train_dataset=Dataset.from_list(case["rows"]),
        processing_class=AutoTokenizer.from_pretrained(folder / "model"),
        callbacks=[script],
        **parts,
    )
    trainer.train()
    log = [entry for entry in trainer.state.log_history if "loss" in entry][-1]
    return {
        "version": trl.__version__,
        "log": log,
        "gradients": script.gradients,
        "advantages": getattr(trainer, "advantages", None),
    }


def main() -> None:
    folder = Path(sys.argv[1])
    torch.set_num_threads(1)
    cases = json.loads((folder / "cases.json").read_text())
    torch.save({name: update(folder, case) for name, case in cases.items()}, folder / "peer.pt")


if __name__ == "__main__":
    main()
