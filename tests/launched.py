"""What each process of a launch runs, and what one process runs to compare it with.

The arguments are ZeRO stages, where 0 is plain data parallelism; or the word fsdp.
"""

import os
import sys

import torch

import agilerl
import language
from agilerl import algorithms
from agilerl.hpo import Mutations, TournamentSelection
from agilerl.training.train_llm import finetune_llm_multiturn

CASES = {
    "GRPO": {"group_size": 3, "batch_size": 6, "beta": 0.1, "update_epochs": 2},
    # Of its steps' samples, the processes get 2 and 1, then 1 and none.
    "LLMPPO": {"micro_batch_size_per_gpu": 1, "batch_size": 3, "share_prompts": False},
    "DPO": {"nll_alpha": 0.5},
    "ILQL": {},
}


def updates(accelerator=None):
    """Two batches, with a mutated rate, clip and rank in between."""
    results, count = {}, int(os.environ["WORLD_SIZE"]) if accelerator else 1
    for name, options in CASES.items():
        algorithm = getattr(algorithms, name)
        member = algorithm(
            model_name="tiny",
            lora_config={"r": 4},
            max_output_tokens=3,
            lr=1e-3,
            accelerator=accelerator,
            **options,
        )
        dealing = {"accelerator": accelerator, "data_batch_size_per_gpu": 4 // count}
        plays = hasattr(member, "play")
        env = language.games(**dealing) if plays else language.gym(algorithm, **dealing)
        metrics = [language.shaken(member).learn(language.experience(member, env))]
        member = member.clone()
        member.lr, member.max_grad_norm = 5e-4, 0.01
        member.networks()["adapter"].add_rank()
        metrics.append(member.learn(language.experience(member, env)))
        state = member.state_dict()
        results[name] = {k: state.get(k) for k in ("adapter", "critic")} | {"metrics": metrics}
    held = sum(p.untyped_storage().nbytes() for p in member.backbone.layers[0].parameters())
    return results, held


def train(out, steps, accelerator=None):
    few = {"training.evo_steps": 3, "training.eval_episodes": 5, "training.score_episodes": 3}
    run = agilerl.train(
        "GRPO",
        "language:Digits",
        model="tiny",
        population=2,
        seed=0,
        network={"r": 4},
        hyperparameters={"max_output_tokens": 3, "group_size": 4, "lr": (5e-3, 3e-2)},
        settings=few,
        steps=steps,
        out=out,
        progress=False,
        accelerator=accelerator,
    )
    return run.journal


def loop(out, accelerator=None):
    options = {"model_name": "tiny", "max_output_tokens": 2, "group_size": 2, "batch_size": 4}
    pop = algorithms.GRPO.population(2, seed=0, lr=1e-2, accelerator=accelerator, **options)
    pop = finetune_llm_multiturn(
        pop,
        2,
        language.Digits,
        max_steps=12,
        evo_steps=1,
        evaluation_rows=3,
        tournament=TournamentSelection(2, True, 2),
        mutation=Mutations(0, 0.5, 0, 0, 0, 0.5, accelerator=accelerator),
        verbose=False,
        accelerator=accelerator,
    )
    pop[0].save_checkpoint(out)
    return [(member.index, member.mut, member.lr, member.fitness) for member in pop]


def divided(out, accelerator=None):
    """Full fine-tuning, and LoRA, on a model that FSDP divides if there is an accelerator."""
    options, results = {"accelerator": accelerator, "fsdp": bool(accelerator)}, {}
    dealing = {"accelerator": accelerator, "data_batch_size_per_gpu": 2 if accelerator else 4}
    for name, lora in (("GRPO", False), ("DPO", False), ("LLMPPO", None)):
        algorithm, own = (
            getattr(algorithms, name),
            {"max_output_tokens": 3, "lr": 1e-3, **CASES[name]},
        )
        model = "tiny" if lora is False else "start/adapter"
        member = algorithm(model_name=model, lora_config=lora, **own, **options)
        env = (
            language.games(**dealing)
            if hasattr(member, "play")
            else language.gym(algorithm, **dealing)
        )
        other = member.clone()
        results[name] = [
            one.learn(language.experience(one, env)) for one in (member, other, member)
        ]

    def train(steps, out):
        given = {"model": "gpt2", "lora": False, "population": 2, "seed": 0, "progress": False}
        few = {"training.evo_steps": 5, "training.eval_episodes": 3, "training.score_episodes": 3}
        values = {"lr": (1e-3, 3e-3)}
        return agilerl.train(
            "SFT",
            "rows.jsonl",
            steps=steps,
            out=out,
            hyperparameters=values,
            settings=few,
            **given,
            **options,
        )

    run = train(30, out)
    history = [
        [(m["fitness"], m["metrics"], m["mut"]) for m in row["members"]] for row in run.journal
    ]
    if accelerator:
        train(20, f"{out}-resumed")
        agilerl.resume(f"{out}-resumed", steps=30, accelerator=accelerator, progress=False)
    held = sum(p.numel() for p in run.best.networks()["adapter"].parameters())
    return {"updates": results, "history": history, "score": run.score}, held


def main_of_fsdp():
    from accelerate import Accelerator

    torch.save(divided("shared", Accelerator(cpu=True)), f"found-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


def main(stages):
    import deepspeed
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.test_utils.testing import AccelerateTestCase

    # Or it would compile for two minutes, to add up tensors in shared memory rather than by gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage in stages:
        AccelerateTestCase().tearDown()  # which forgets the last accelerator
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        plugin = DeepSpeedPlugin(zero_stage=stage) if stage else None
        accelerator = Accelerator(cpu=not stage, deepspeed_plugin=plugin)
        found = {"updates": updates(accelerator), "loop": loop(f"loop-{stage}", accelerator)}
        train(f"run-{stage}", 12, accelerator)
        run = agilerl.resume(f"run-{stage}", steps=18, accelerator=accelerator, progress=False)
        found |= {"history": run.journal, "best": run.best.state_dict()}
        torch.save(found, f"found-{stage}-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:] == ["fsdp"]:
        main_of_fsdp()
    else:
        main(list(map(int, sys.argv[1:])))
