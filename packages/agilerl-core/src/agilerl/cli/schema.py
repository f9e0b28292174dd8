"""A JSON Schema of manifests, for editors. It has the keys of every installed plugin."""

import contextlib
import math
from collections.abc import Iterable, Mapping

from agilerl.algorithms.hyperparameter import Hyperparameter, attributes
from agilerl.engine.engine import PATHS
from agilerl.errors import UsageError
from agilerl.hpo.mutations import NO_MUTATION
from agilerl.plugins.hooks import AlgorithmEntry
from agilerl.plugins.registry import registry
from agilerl.protocols import State
from agilerl.runs.manifest import Manifest

_RANGE = {"$ref": "#/$defs/Range"}
_TYPES = {bool: "boolean", int: "integer", float: "number"}
_RANGE_KEYS = "min max choices shrink_factor grow_factor dtype scale"


def manifest_schema() -> State:
    """It knows only the usual spelling of a key, and no rule that joins two of them."""
    schema = Manifest.model_json_schema()
    models = schema["$defs"]
    for model in (schema, *models.values()):
        model["properties"] = {key: _or_empty(value) for key, value in model["properties"].items()}
        model["additionalProperties"] = False
    models["Environment"]["properties"]["eval_task"]["anyOf"].append({"type": "string"})
    models["Range"] = {
        "anyOf": [{"type": "array"}, _mapping({key: {} for key in _RANGE_KEYS.split()})]
    }
    training = models["Training"]["properties"]
    training["selection"], training["engine"] = _one_of(_names("selection")), _one_of(PATHS)
    training["hindsight"]["anyOf"].append({"const": False})
    weights = {name: {"type": "number"} for name in (NO_MUTATION, "new_layer", *_names("mutation"))}
    models["Mutation"]["properties"]["probabilities"] = _mapping(weights)
    schema["properties"] |= {
        "algorithm": {
            "type": "object",
            "required": ["name"],
            "properties": {"name": _one_of(_names("algorithm"))},
        },
        "reporters": _mapping({name: {"type": "object"} for name in _names("reporter")}),
    }
    rules = []
    for _, entry in registry().entries("algorithm"):
        with contextlib.suppress(UsageError):  # it needs a distribution that is not installed
            rules.append(_rule(registry().find("algorithm", entry.name)))
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "allOf": rules}


def _rule(entry: AlgorithmEntry) -> State:
    """The keys that a manifest has if it names this algorithm."""
    specs = attributes(registry().load("algorithm", entry.name))
    options = {option.name: {"description": option.help} for option in entry.options}
    own = {name: _hyperparameter(spec) for name, spec in specs.items()}
    searched = {name: _RANGE for name, spec in specs.items() if not spec.fixed}
    then = _under(["mutation", "rl_hp_selection"], _mapping(searched))
    then["properties"]["algorithm"] = _mapping({"name": {}, **options, **own})
    placed = [_under(option.path.split("."), options[option.name]) for option in entry.options]
    named = _under(["algorithm", "name"], {"enum": [entry.name, *entry.aliases]})
    return {"if": named, "then": {"allOf": [then, *placed]}}


def _hyperparameter(spec: Hyperparameter[object]) -> State:
    if spec.words:
        value: State = {"enum": list(spec.words)}
    elif spec.kind not in _TYPES:
        value = {"type": ["array", "number"]}
    else:
        bounds = {"minimum": spec.low, "maximum": spec.high, "exclusiveMinimum": spec.above}
        value = {k: v for k, v in bounds.items() if v is not None and math.isfinite(v)}
        value["type"] = _TYPES[spec.kind]
    forms = [value] if spec.fixed else [value, _RANGE]
    default = {} if spec.default == math.inf else {"default": spec.default}
    return {"description": spec.help, **default, "anyOf": forms}


def _names(kind: str) -> list[str]:
    return [name for _, entry in registry().entries(kind) for name in (entry.name, *entry.aliases)]


def _one_of(values: Iterable[str]) -> State:
    return {"enum": [*values, None]}


def _mapping(properties: Mapping[str, State]) -> State:
    own = {key: _or_empty(dict(value)) for key, value in properties.items()}
    return {"type": ["object", "null"], "properties": own, "additionalProperties": False}


def _or_empty(schema: State) -> State:
    """An empty entry is as if it were left out."""
    notes = {key: schema.pop(key) for key in ("title", "description", "default") if key in schema}
    return notes | {"anyOf": [*schema.get("anyOf", [schema]), {"type": "null"}]}


def _under(keys: list[str], schema: State) -> State:
    return {"properties": {keys[0]: _under(keys[1:], schema)}} if keys else schema
