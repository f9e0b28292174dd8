"""The language-model losses, their gradients and the advantages, against TRL's trainers.

    python benchmarks/trl_losses.py --peer PATH/TO/python

Both sides load one tiny random Llama and three adapters: the reference, the old policy that we
sample the completions from, and the current policy that is differentiated. Errors are relative:
a gradient's is that of the worst tensor, as a share of that tensor's largest element.
With some seeds a policy loss cancels to almost zero, and rounding alone then exceeds the tolerance.

`nox -s trl_losses` builds the peer's environment first.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
import trl_losses_peer
from peft import LoraConfig, get_peft_model
from trl_losses_peer import become

TOLERANCE = 1e-5
PROMPTS, GROUP, LIMIT, TEMPERATURE = 4, 6, 10, 0.7
WORDS = "abcdefgh"
CHAT = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
CLIPPED = {
    "clip_ratio/low_mean": "below",
    "clip_ratio/high_mean": "above",
    "cispo_clip_ratio": "capped",
}


@dataclass(frozen=True)
class Case:
    algorithm: str
    ours: dict[str, Any] = field(default_factory=dict)
    theirs: dict[str, Any] = field(default_factory=dict)

    def with_beta(self, beta: float) -> "Case":
        return replace(self, ours=self.ours | {"beta": beta}, theirs=self.theirs | {"beta": beta})


def policy_case(ours: dict[str, Any], **theirs: Any) -> Case:
    same = {"temperature": TEMPERATURE}
    ours = same | {"group_size": GROUP, "max_output_tokens": LIMIT, "clip_coef": 0.2} | ours
    theirs = same | {"num_generations": GROUP, "max_completion_length": LIMIT} | theirs
    return Case("GRPO", ours, {"epsilon": 0.2, "use_bias_correction_kl": False} | theirs)


POLICY_CASES = {
    "GRPO": policy_case({"loss_type": "grpo"}, loss_type="grpo"),
    "Dr. GRPO": policy_case({"loss_type": "dr_grpo"}, loss_type="dr_grpo", scale_rewards="none"),
    "DAPO": policy_case({"loss_type": "dapo"}, loss_type="dapo", epsilon_high=0.28),
    "GSPO": policy_case(
        {"loss_type": "gspo", "clip_coef": 0.05},  # a whole completion's ratio strays less
        loss_type="grpo",
        importance_sampling_level="sequence",
        epsilon=0.05,
    ),
    "CISPO": policy_case(
        {"loss_type": "cispo", "clip_high": 0.3}, loss_type="cispo", epsilon_high=1.3
    ),
    # Filters change what is sampled, but not the probabilities in the ratio.
    "GRPO, filtered sampling": policy_case(
        {"top_k": 6, "min_output_tokens": 2, "repetition_penalty": 1.2}, loss_type="grpo"
    ),
    "DAPO in micro-batches": policy_case(
        {"loss_type": "dapo", "micro_batch_size_per_gpu": 5}, loss_type="dapo", epsilon_high=0.28
    ),
}
CASES = {
    **{
        name + ending: case.with_beta(beta)
        for name, case in POLICY_CASES.items()
        for ending, beta in (("", 0.0), (", KL", 0.1))
    },
    "DPO": Case("DPO").with_beta(0.3),
    "DPO with SFT": Case(
        "DPO", {"nll_alpha": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}
    ).with_beta(0.3),
    "SFT": Case("SFT", {}, {"completion_only_loss": True}),
}


def write_model(folder: Path) -> None:
    """So few words that completions end at every length."""
    words = ["<pad>", "<end>", "<user>", "<assistant>", *WORDS]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>", chat_template=CHAT
    ).save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    base = transformers.LlamaForCausalLM(config)
    base.save_pretrained(folder / "model")
    lora = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, lora)
    for name in ("reference", "old", "current"):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.04 * torch.randn_like(weight)
        model.save_pretrained(folder / name)


def last_update(agent: Any, batch: Any, current: Path) -> dict[str, Any]:
    """Learn, but in place of each optimiser step, go to the current policy."""
    adapter, update = agent.adapter, agent.optimizer_step
    found: dict[str, Any] = {}

    def step(*_: float) -> float:
        lora = adapter.lora
        slopes = replace(lora, down=[p.grad for p in lora.down], up=[p.grad for p in lora.up])
        found["gradients"] = {
            f"base_model.model.{name}.lora_{part}.weight": gradient.clone()
            for name, *pair in slopes.layers()
            for part, gradient in zip("AB", pair, strict=True)
        }
        become(agent.actor, current)
        return 0.0

    def watched(*arguments: Any) -> dict[str, float]:
        metrics = update(*arguments)
        found["loss"] = metrics["loss"]
        return metrics

    adapter.step, agent.optimizer_step = step, watched
    agent.learn(batch)
    return found


def message(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def phrase(draw: random.Random) -> str:
    return " ".join(draw.choices(WORDS, k=draw.randint(1, 9)))


def policy_update(agent: Any, tokenizer: Any, folder: Path, draw: random.Random) -> dict[str, Any]:
    from agilerl.llm_envs import ReasoningGym  # type: ignore[import-not-found]
    from agilerl_llm.losses import POLICY_LOSSES, group_advantages

    rows = [{"question": phrase(draw), "answer": ""} for _ in range(PROMPTS)]
    gym = ReasoningGym(rows, rows, tokenizer, lambda *_: draw.random(), None, PROMPTS)
    agent.update_epochs = 2  # the second meets the current policy
    become(agent.actor, folder / "old")
    prompts = gym.reset()
    ids, masks = agent.get_action(prompts)
    rewards = gym.step(ids)[1]
    rewards[1] = 0.5  # a group that we skip, and that must still count in the mean
    task = {
        "rows": [{"prompt": prompt["text"]} for prompt in prompts],
        "prompt_ids": [prompt["input_ids"][0].tolist() for prompt in prompts for _ in range(GROUP)],
        "completion_ids": [
            row[1:][mask].tolist()
            for group in zip(ids, masks, strict=True)
            for row, mask in zip(*group, strict=True)
        ],
        "rewards": rewards.flatten().tolist(),
    }
    advantages = group_advantages(rewards, POLICY_LOSSES[agent.loss_type].scaled).flatten()
    found = last_update(agent, (ids, masks, rewards), folder / "current")
    return found | {"task": task, "advantages": advantages}


def text_update(agent: Any, tokenizer: Any, folder: Path, draw: random.Random) -> dict[str, Any]:
    """Each side applies the chat template and tokenises for itself."""
    from agilerl.llm_envs import PreferenceGym, SFTGym

    if agent.algo == "DPO":
        make, names = PreferenceGym, {"chosen": "chosen", "rejected": "rejected"}
    else:
        make, names = SFTGym, {"target": "completion"}
    rows = [{name: phrase(draw) for name in ("prompt", *names)} for _ in range(GROUP)]
    chats = [
        {"prompt": message("user", row["prompt"])}
        | {theirs: message("assistant", row[ours]) for ours, theirs in names.items()}
        for row in rows
    ]
    become(agent.actor, folder / "current")
    batch = make(rows, rows, tokenizer, len(rows), chat=True).reset()
    return last_update(agent, batch, folder / "current") | {"task": {"rows": chats}}


def our_update(case: Case, folder: Path, seed: int) -> dict[str, Any]:
    from agilerl import algorithms

    agent = getattr(algorithms, case.algorithm)(
        actor_network=trl_losses_peer.load_policy(folder),
        batch_size=PROMPTS * GROUP,
        seed=seed,
        **case.ours,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    update = policy_update if case.algorithm == "GRPO" else text_update
    return update(agent, tokenizer, folder, random.Random(seed))


def peer_updates(python: str, folder: Path, ours: dict[str, Any]) -> dict[str, Any]:
    tasks = {
        name: {"trainer": case.algorithm, "settings": case.theirs, **ours[name]["task"]}
        for name, case in CASES.items()
    }
    (folder / "cases.json").write_text(json.dumps(tasks))
    done = subprocess.run(
        [python, trl_losses_peer.__file__, folder],
        capture_output=True,
        text=True,
        env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    if done.returncode:
        sys.exit(f"The peer exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return torch.load(folder / "peer.pt")


def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return float(((ours - theirs).abs().max() / theirs.abs().max()).nan_to_num(torch.inf))


def compare(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[list[str], bool]:
    """A row's cells, and whether the sides agree."""
    log, slopes = theirs["log"], theirs["gradients"]
    names = slopes.keys() | ours["gradients"].keys()
    errors = [
        abs(ours["loss"] - log["loss"]) / abs(log["loss"]),
        max(error(ours["gradients"][name], slopes[name]) for name in names),
    ]
    clipped = {name: share for name, share in log.items() if name in CLIPPED}
    if "advantages" in ours:  # the peer shuffles them, and the gradients vouch for the order
        errors.append(error(*(side["advantages"].sort()[0] for side in (ours, theirs))))
    cells = [f"{value:.1e}" for value in errors] + [""] * (3 - len(errors))
    shares = ", ".join(f"{share:.0%} {CLIPPED[name]}" for name, share in clipped.items())
    agree = all(value <= TOLERANCE for value in errors)
    return [f"{log['loss']:.6f}", *cells, shares, "yes" if agree else "**no**"], agree


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", required=True, help="an interpreter with TRL and peft")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder)
        ours = {name: our_update(case, folder, options.seed) for name, case in CASES.items()}
        theirs = peer_updates(options.peer, folder, ours)

    print("| Case | Loss | Its error | Gradients' | Advantages' | Clipped | Agree |")
    print("|---|---|---|---|---|---|---|")
    failed = False
    for name in CASES:
        cells, agree = compare(ours[name], theirs[name])
        print(f"| {' | '.join([name, *cells])} |")
        failed |= not agree
    print(f"\nAgainst TRL {theirs['SFT']['version']}, within {TOLERANCE:.0e}.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
