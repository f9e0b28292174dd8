"""The keys of algorithms that build their own networks: for one agent, teams and bandits."""

import re

from agilerl.compat.manifests.draft import Draft
from agilerl.compat.manifests.search import generation_steps
from agilerl.errors import UsageError, number, refuse_unknown, truth
from agilerl.plugins.hooks import AlgorithmEntry
from agilerl.plugins.registry import canonical

_MLP = {"layer_norm": True, "max_hidden_layers": 6, "min_mlp_nodes": 8, "max_mlp_nodes": 256}
_LATENT = {"latent_dim": 32, "min_latent_dim": 8, "max_latent_dim": 128}
_ARCHITECTURES = ("mlp", "cnn", "simba", "multiinput", "lstm", "cnnlstm")
_EPSILON = {"eps_start": 1.0, "eps_end": 0.1, "eps_decay": 0.995}
_FACTORIES = ("gymnasium:make", "gym:make")
_DATASETS = "environment.minari_dataset_id", "environment.dataset_path"
_OLD_MPE = "pettingzoo.mpe."


def translate(draft: Draft, entry: AlgorithmEntry) -> None:
    names = draft.hyperparameters
    _environment(draft)
    _network(draft, has_memory="recurrent" in names)
    _engine(draft)
    _replay(draft, is_prioritised="alpha" in names and "prior_eps" in names)
    if draft.get("training.steps") is None:
        draft.default("training.max_steps", 1_000_000)
    draft.default("training.recipe", False)
    draft.only("algorithm.normalize_images", [True], "Images are always scaled to [0, 1].")
    draft.only("training.experience_sharing", [True], "Members always share their replay.")
    if entry.task_loader == "bandit":
        _bandit(draft)
        return
    draft.default("training.evo_steps", 5_000 if entry.name == "CQN" else 10_000)
    if draft.get("training.eval_episodes") is None:
        draft.default("training.eval_loop", 1)
    if entry.task_loader == "pettingzoo":
        _team(draft)
    else:
        draft.drop("there is one agent", "training.sum_scores")
    draft.drop("it is for bandits", "training.episode_steps")
    if draft.get("environment.dataset") is not None or "update_epochs" in names:
        draft.drop("nothing is collected first", "training.learning_delay", shared=True)
    for key, value in _EPSILON.items():
        if entry.name == "DQN" and draft.get(f"algorithm.{key}") is None:
            draft.default(f"training.{key}", value)
        elif key not in names:
            draft.drop(f"{entry.name} has no epsilon", f"training.{key}", shared=True)


def _environment(draft: Draft) -> None:
    draft.move("environment.env_config", "environment.config")
    draft.move("environment.path", "environment.folder")
    draft.default("environment.dataset", draft.take(*_DATASETS))
    draft.refuse("Fetch it first, with `minari download`.", "environment.remote")
    draft.only("environment.default_type", ["float32"], "Observations keep their space's type.")
    draft.only("environment.factory", _FACTORIES, "Name a function of no id as the entrypoint.")
    if truth("environment.sync", draft.take("environment.sync") or False):
        draft.default("environment.vectorization", "sync")
    wrappers = draft.take("environment.env_wrappers") or draft.get("environment.wrappers") or []
    if isinstance(wrappers, list):  # a wrapper with options is a pair
        pairs = [w for w in wrappers if isinstance(w, list | tuple) and len(w) == 2]
        draft.has_their_keys |= bool(pairs)
        wrappers = [{w[0]: w[1]} if w in pairs else w for w in wrappers]
    draft.set("environment.wrappers", wrappers)
    if re.fullmatch(r"[\w/-]+-v\d+", str(draft.get("environment.entrypoint"))):  # an id
        draft.set("environment.name", draft.take("environment.entrypoint"))


def _network(draft: Draft, has_memory: bool) -> None:
    if (given := draft.take("algorithm.net_config")) is not None:
        draft.default("network", given)
    if not draft.mapping("network").keys() & {"arch", "encoder_config", "head_config", *_LATENT}:
        return  # there is none, or one for each agent
    if (arch := draft.take("network.arch", "network.encoder_config.arch")) is not None:
        refuse_unknown("arch", [arch := canonical(str(arch))], _ARCHITECTURES)
    if arch in ("lstm", "cnnlstm") and has_memory:
        draft.default("algorithm.recurrent", True)
    elif arch == "cnnlstm":
        raise UsageError("arch: cnn_lstm needs an algorithm that has a memory, such as PPO.")
    elif arch in ("lstm", "simba"):
        draft.set("network.simba" if arch == "simba" else "network.recurrent", True)
    elif arch:
        draft.default("network.encoder_cls", arch)
    draft.move("network.random_seed", "training.seed")
    for key, value in _LATENT.items():
        draft.default(f"network.{key}", value)
    for block in ("encoder_config", "encoder_config.mlp_config", "head_config"):
        if isinstance(draft.get(f"network.{block}.hidden_size"), list):
            for key, value in _MLP.items():
                draft.default(f"network.{block}.{key}", value)
    for block in ("mlp_config", "cnn_config"):
        draft.take(f"network.encoder_config.{block}.arch")
    draft.take("network.head_config.arch")
    if draft.get("network.encoder_config.dropout") == 0:
        draft.remove("network.encoder_config.dropout")
    # Here an `mlp_config` is what sends the vectors through an MLP.
    if (uses_mlp := draft.take("network.encoder_config.vector_space_mlp")) is not None:
        if truth("vector_space_mlp", uses_mlp):
            draft.default("network.encoder_config.mlp_config", {"hidden_size": [64]})
        else:
            draft.drop("vector_space_mlp is off", "network.encoder_config.mlp_config", shared=True)


def _engine(draft: Draft) -> None:
    graphs, mode = draft.take("algorithm.cudagraphs"), draft.take("algorithm.torch_compiler")
    if truth("cudagraphs", graphs or False) or mode:
        draft.default("training.engine", "compiled")
    draft.drop("all agents act in one pass", "algorithm.action_batch_size")
    draft.only("algorithm.bptt_sequence_type", ["chunked"], "Sequences never overlap.")
    draft.refuse("Give max_seq_len and learn_step.", "algorithm.rollout_buffer_config")


def _replay(draft: Draft, is_prioritised: bool) -> None:
    draft.move("replay_buffer.memory_size", "replay_buffer.max_size")
    draft.only("replay_buffer.kind", ["classic"], "The other is for language models.")
    draft.drop("the other keys say which buffer it is", "replay_buffer.standard_buffer")
    steps = draft.take("replay_buffer.n_step_buffer_args.n_step")
    alpha = draft.take("replay_buffer.per_buffer_args.alpha")
    for section in ("n_step_buffer_args", "per_buffer_args"):
        refuse_unknown(f"key of {section}", draft.mapping(f"replay_buffer.{section}"), ())
        draft.take(f"replay_buffer.{section}")
    if (flag := draft.take("replay_buffer.n_step_buffer")) is not None:
        steps = (steps or draft.get("algorithm.n_step") or 3) if truth("n_step_buffer", flag) else 1
        draft.set("algorithm.n_step", steps)
    if not is_prioritised:
        draft.refuse("Only RainbowDQN has priorities.", "replay_buffer.per_buffer")
    elif (flag := draft.take("replay_buffer.per_buffer")) is not None:
        draft.default("algorithm.alpha", alpha if truth("per_buffer", flag) else 0)


def _team(draft: Draft) -> None:
    if isinstance(name := draft.get("environment.name"), str) and name.startswith(_OLD_MPE):
        draft.has_their_keys = True
        draft.set("environment.name", f"mpe2.{name.removeprefix(_OLD_MPE)}")
    is_sum = draft.take("training.sum_scores") in (None, True)
    draft.default("environment.config.aggregate", "sum" if is_sum else "mean")


def _bandit(draft: Draft) -> None:
    """There a fitness is the sum over `eval_steps` pulls. Here a table's is its rows' mean."""
    evaluation = draft.count("training.episode_steps", 500)
    draft.take("training.episode_steps")
    evolution = draft.count("training.evo_steps", 500)
    draft.set("training.evo_steps", generation_steps(draft, evolution, evaluation))
    draft.drop("a bandit pulls in one environment", "environment.num_envs", shared=True)
    draft.drop("a bandit learns from its first pulls", "training.learning_delay", shared=True)
    draft.move("environment.targets", "environment.config.targets")
    if (features := draft.take("environment.features")) is None:
        return
    draft.set("environment.name", features)
    pulls, loops = draft.count("training.eval_steps", 500), draft.count("training.eval_loop", 1)
    draft.remove("training.eval_steps")
    draft.remove("training.eval_loop")
    draft.default("training.eval_episodes", pulls * loops)
    if (target := draft.get("training.target_score")) is not None:
        draft.set("training.target_score", number("training.target_score", target) / pulls)
