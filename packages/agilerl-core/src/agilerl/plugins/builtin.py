"""The core's own plugin, found through the same entry point as any other."""

from agilerl.plugins.hooks import ON_POLICY, AlgorithmEntry, Entry, hookimpl

REQUIRES_API = 1


@hookimpl
def agilerl_algorithms() -> list[AlgorithmEntry]:
    def entry(
        name: str,
        module: str,
        summary: str,
        aliases: tuple[str, ...] = (),
        population: str = AlgorithmEntry.population,
        for_box_actions: str = "",
    ) -> AlgorithmEntry:
        return AlgorithmEntry(
            name,
            f"agilerl.algorithms.{module}:{name}",
            summary=summary,
            aliases=aliases,
            population=population,
            for_box_actions=for_box_actions,
        )

    return [
        entry("DQN", "dqn", "Double deep Q-learning with n-step returns and action masks"),
        entry("RainbowDQN", "dqn_rainbow", "Distributional, noisy DQN", aliases=("Rainbow",)),
        entry(
            "CQN",
            "cqn",
            "Conservative Q-learning from a dataset",
            aliases=("CQL",),
            for_box_actions="ContinuousCQL",
        ),
        entry("DDPG", "ddpg", "Deterministic policy gradients for Box actions"),
        entry("TD3", "td3", "DDPG with twin critics and a smoothed target"),
        entry("SAC", "sac", "Soft actor-critic for Box actions"),
        entry("PPO", "ppo", "Proximal policy optimisation for any actions", population=ON_POLICY),
        entry("BC", "bc", "Behaviour cloning from a dataset"),
        entry("TD3BC", "td3_bc", "TD3 that keeps near a dataset's actions", aliases=("TD3+BC",)),
        entry("IQL", "iql", "Implicit Q-learning from a dataset, for Box actions"),
        entry("ContinuousCQL", "continuous_cql", "Conservative Q-learning for Box actions"),
    ]


@hookimpl
def agilerl_mutations() -> list[Entry]:
    return [
        Entry("rl_hp_mut", "agilerl.hpo.mutations:mutate_hyperparameters"),
        Entry("arch_mut", "agilerl.hpo.mutations:mutate_architecture"),
        Entry("act_mut", "agilerl.hpo.mutations:mutate_activation"),
        Entry("params_mut", "agilerl.hpo.mutations:mutate_weights"),
        Entry("dormant_mut", "agilerl.hpo.dormant:renew_dormant_units"),
    ]


@hookimpl
def agilerl_selections() -> list[Entry]:
    return [
        Entry("leader", "agilerl.hpo.leader:Leader"),
        Entry("multi_frequency", "agilerl.hpo.strategies:MultiFrequency"),
        Entry("tournament", "agilerl.hpo.strategies:Tournament"),
        Entry("halving", "agilerl.hpo.strategies:Halving"),
        Entry("none", "agilerl.hpo.strategies:KeepAll"),
    ]


@hookimpl
def agilerl_task_loaders() -> list[Entry]:
    return [Entry("gymnasium", "agilerl.envs.make:gymnasium_task")]


@hookimpl
def agilerl_manifest_formats() -> list[Entry]:
    return [Entry("AgileRL", "agilerl.compat.manifests")]


@hookimpl
def agilerl_reporters() -> list[Entry]:
    board = "agilerl.report.tensorboard:TensorBoardReporter"
    return [
        Entry("tensorboard", board, needs=("tensorboard",)),
        Entry("wandb", "agilerl.report.wandb:WandbReporter", needs=("wandb",)),
    ]


@hookimpl
def agilerl_exporters() -> list[Entry]:
    module = "agilerl.exporters.onnx"
    return [
        Entry("onnx", f"{module}:write", summary="A file for the greedy policy, as ONNX."),
        Entry("onnx_masked", f"{module}:write_masked", summary="The same, with an action_mask."),
    ]
