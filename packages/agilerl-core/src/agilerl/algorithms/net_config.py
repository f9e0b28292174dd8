"""Completes a user's `net_config` with an algorithm's defaults, and finds plugins' blocks."""

from collections.abc import Mapping

from agilerl.plugins.registry import registry

ENCODER_CHOICES = ("encoder_cls", "simba", "recurrent")


def with_defaults(
    given: Mapping[str, object] | None, defaults: Mapping[str, object]
) -> Mapping[str, object] | None:
    """A user who chooses another encoder gets none of the default one's settings."""
    if not defaults or not isinstance(given, Mapping | None):
        return given
    given = given or {}
    if any(given.get(key) not in (None, False, defaults.get(key)) for key in ENCODER_CHOICES):
        dropped = (*ENCODER_CHOICES, "encoder_config")
        defaults = {key: value for key, value in defaults.items() if key not in dropped}
    return _merged(defaults, given)


def _merged(beneath: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    result = {**beneath, **given}
    for key, top in given.items():
        if isinstance(top, Mapping) and isinstance(low := beneath.get(key), Mapping):
            result[key] = _merged(low, top)
    return result


def block_name(config: object) -> str | None:
    """Its `encoder_cls`, if that is the name under which a plugin adds a block."""
    name = config.get("encoder_cls") if isinstance(config, Mapping) else None
    return name if isinstance(name, str) and registry().claims("import_path", _path(name)) else None


def load_block(name: str) -> type:
    return registry().load("import_path", _path(name))


def _path(name: str) -> str:
    return f"agilerl.modules.{name}"
