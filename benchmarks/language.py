"""Run the language examples on a real model, and check what they claim with plain peft.

It fails unless each gain is over three standard errors, and peft gives the logits that we do.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import agilerl
from agilerl_llm.model.trie import Trie

EXAMPLES = Path(__file__).parents[1] / "examples" / "llm"
TOLERANCE = 1e-3


@torch.no_grad()
def logit_error(agent: Any, plain: Any, rows: list[dict[str, str]]) -> float:
    """The largest difference between peft's logits and those of the path that trained."""
    prompts = [agent.processor.format().prompt(next(iter(row.values()))).tokens for row in rows]
    backbone, trie = agent.backbone, Trie(prompts, agent.device)
    with backbone.with_adapter(agent.adapter.lora), backbone.packed_attention():
        ours = backbone.logits(backbone.packed_features(trie.tokens, trie.positions, trie)).cpu()
    return max(
        float((plain(torch.tensor(prompt).long()[None]).logits[0] - ours[path]).abs().max())
        for prompt, path in zip(prompts, trie.paths, strict=True)
    )


@torch.no_grad()
def prefers_chosen(agent: Any, plain: Any, rows: list[dict[str, str]]) -> float:
    """The share of pairs whose chosen response is the likelier, with no reference taken off."""
    chat = agent.processor.format()

    def logp(row: dict[str, str], column: str) -> float:
        (example,) = chat.examples([chat.example_text(row, "prompt", [column])])
        whole = torch.tensor(example.responses[0].tokens).long()
        tokens, response = whole[:-1], whole[len(example.prompt) :]
        logits = plain(tokens[None], logits_to_keep=len(response)).logits[0]
        return float(logits.log_softmax(-1).gather(1, response[:, None]).sum())

    return float(np.mean([logp(row, "chosen") > logp(row, "rejected") for row in rows]))


def check(name: str, seed: int, out: Path) -> bool:
    sys.argv = [name, "--seed", str(seed), "--out", str(out)]
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    run = example["run"]
    rows = example.get("further") or [{"prompt": example["opening"]}]
    base = AutoModelForCausalLM.from_pretrained(example["options"]["model"], dtype=torch.float32)
    plain = PeftModel.from_pretrained(base, out / "best" / "adapter")
    error = logit_error(agilerl.load(out, model_config={"dtype": "float32"}), plain, rows[:8])
    mutations = [m["mut"] for row in run.journal for m in row["members"] if m["mut"]]
    print(
        f"{name}, seed {seed}: {example['errors']:.1f} standard errors; score {run.score:.3f}; "
        f"{run.steps} rows in {run.seconds:.0f} s; logits within {error:.1e} of peft's; "
        f"rank {plain.peft_config['default'].r}, lr {run.best.lr:.1e}; mutations {mutations}",
        flush=True,
    )
    if "chosen" in rows[0]:
        after = prefers_chosen(run.best, plain, rows)
        with plain.disable_adapter():
            before = prefers_chosen(run.best, plain, rows)
        print(f"Chosen is the likelier in {before:.3f} before, and {after:.3f} after.", flush=True)
    return example["errors"] > 3 and error < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", default=["grpo", "dpo", "sft", "multiturn"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    sys.path.insert(0, str(EXAMPLES))
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            check(name, seed, Path(scratch, f"{name}-{seed}"))
            for seed in options.seeds
            for name in options.examples
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
