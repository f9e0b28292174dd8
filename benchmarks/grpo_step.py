"""Steps of GRPO, SFT and DPO against TRL's, in turns on the same cores, and a member's memory.

    python benchmarks/grpo_step.py --peer PATH/TO/python

A GRPO step generates 8 completions for each of 2 prompts, scores them and updates a LoRA adapter of
rank 16 once. Each run is a process of its own, whose first step is reported apart.

`nox -s grpo_step` builds the peer's environment first. Run nothing else meanwhile.
"""

import argparse
import statistics
import sys

from grpo_step_workload import MODEL, OURS, SET_UPS, SUPERVISED, WORKLOADS
from measuring import Runs, measure, span

MEMBERS = 5
SPEED_TARGETS, MEMBER_TARGET = {"short": 4, "long": 4, "sft": 2, "dpo": 2}, 5
# Without checkpointing the peer keeps about 3.5 MB a token, too much for a whole long batch.
USUAL_SET_UPS = {
    "short": ["batch-16", "batch-16-bf16", "checkpointed-1", "checkpointed-1-bf16"],
    "long": ["static-4", "static-4-bf16", "checkpointed-1"],
    "sft": ["batch-1", "batch-1-bf16", "batch-8-bf16", "checkpointed-1"],
    "dpo": ["batch-1", "batch-1-bf16", "batch-4-bf16", "checkpointed-1"],
}


def compare(workload: str, options: argparse.Namespace) -> dict[str, Runs]:
    """The runs of each side. Ours go first and last, since a machine's speed drifts."""
    set_ups = list(dict.fromkeys(options.set_ups or USUAL_SET_UPS[workload]))
    same = {"workload": workload, "steps": 1 + options.steps, "model": options.model}
    runs: dict[str, Runs] = {}
    for side in [*options.ours, *[*set_ups, *options.ours] * options.repeats]:
        if side in OURS:
            result = measure("grpo_step", sys.executable, side=side, **same)
        else:
            result = measure(
                "grpo_step", options.peer, side=side, threads=options.peer_threads, **same
            )
        runs.setdefault(side, []).append(result)
    return runs


def warm(runs: Runs, key: str = "seconds") -> list[float]:
    return [value for run in runs for value in run[key][1:]]


def peak(runs: Runs) -> float:
    return max(run["peak_bytes"] for run in runs) / 1e9


def step_row(workload: str, side: str, runs: Runs) -> list[str]:
    return [
        workload,
        side if side in OURS else f"TRL {runs[0]['version']}, {side}",
        str(runs[0]["threads"]),
        span(warm(runs, "completion_tokens")),
        span([run["seconds"][0] for run in runs], ".2f"),
        span(warm(runs), ".2f"),
        f"{peak(runs):.2f}",
    ]


def ratio_row(workload: str, own: str, runs: dict[str, Runs]) -> list[str]:
    seconds = {side: statistics.median(warm(done)) for side, done in runs.items()}
    peers = [side for side in runs if side not in OURS]
    fastest = min(peers, key=lambda side: seconds[side])
    leanest = min(peers, key=lambda side: peak(runs[side]))
    ours, theirs = warm(runs[own]), warm(runs[fastest])
    speed_up = (
        f"{seconds[fastest] / seconds[own]:.2f} "
        f"({min(theirs) / max(ours):.2f} to {max(theirs) / min(ours):.2f})"
    )
    return [
        workload,
        own,
        speed_up if same_work(runs[own], runs[fastest]) else f"{speed_up}, **unequal work**",
        fastest,
        str(SPEED_TARGETS[workload]),
        f"{peak(runs[own]) / peak(runs[fastest]):.2f}",
        f"{peak(runs[own]) / peak(runs[leanest]):.2f}",
        leanest,
    ]


def same_work(*sides: Runs) -> bool:
    """The sides draw different samples, so a few completions may end early on only one."""
    tokens = [statistics.mean(warm(runs, "completion_tokens") or [0]) for runs in sides]
    adapters = {run["adapter_bytes"] for runs in sides for run in runs}
    return len(adapters) == 1 and min(tokens) >= 0.95 * max(tokens)


def member_rows(model: str) -> list[list[str]]:
    steady = measure("grpo_step", sys.executable, workload="members", members=MEMBERS, model=model)
    sizes = {"after a GRPO step each": (steady["rss_bytes"][0], steady["rss_bytes"][-1])}
    for algorithm in ("SFT", "GRPO"):
        one, many = (
            measure("grpo_step", sys.executable, workload=algorithm, members=members, model=model)[
                "peak_bytes"
            ]
            for members in (1, MEMBERS)
        )
        sizes[f"peak of two {algorithm} generations"] = one, many
    return [
        [
            name,
            f"{one / 1e9:.2f}",
            f"{many / 1e9:.2f}",
            f"{(many - one) / (MEMBERS - 1) / steady['adapter_bytes']:.2f}",
            str(MEMBER_TARGET),
        ]
        for name, (one, many) in sizes.items()
    ]


def print_table(heading: str, rows: list[list[str]]) -> None:
    if rows:
        print(f"\n| {heading} |\n{'|---' * len(rows[0])}|")
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*WORKLOADS, *SUPERVISED, "members"]
    parser.add_argument("--peer", help="an interpreter with TRL and peft; not for `members`")
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--set-ups",
        nargs="+",
        choices=SET_UPS,
        help="the peer's; unless given, some that are fast or lean",
    )
    parser.add_argument("--ours", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--peer-threads", type=int, help="one for each core, unless given")
    parser.add_argument("--steps", type=int, default=3, help="in each run, after the first")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each of the peer's set-ups")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    if options.steps < 1 or options.repeats < 1:
        parser.error("--steps and --repeats must be above 0")
    if not options.peer and set(options.workloads) & set(USUAL_SET_UPS):
        parser.error(f"--peer is needed for {', '.join(USUAL_SET_UPS)}")

    steps, ratios, members, failed = [], [], [], False
    for workload in options.workloads:
        try:
            if workload == "members":
                members = member_rows(options.model)
            else:
                runs = compare(workload, options)
                steps += [step_row(workload, side, done) for side, done in runs.items()]
                ratios += [ratio_row(workload, own, runs) for own in options.ours]
        except ChildProcessError as failure:
            print(f"{workload} is left out: {failure}", file=sys.stderr)
            failed = True
    print_table(
        "Workload | Side | Threads | Completion tokens a step | First step, s | Later steps, s "
        "| Peak RSS, GB",
        steps,
    )
    print_table(
        f"RSS | 1 member, GB | {MEMBERS} members, GB | Each further one, in adapters | At most",
        members,
    )
    print_table(
        "Workload | Side | Speed-up | Over the fastest | At least | Share of its peak RSS "
        "| Share of the leanest's | Which is",
        ratios,
    )
    sys.exit(failed)


if __name__ == "__main__":
    main()
