"""Rotations, which producers announce under the same keys whatever the format of the weights."""

from packmul.checkpoints.settings import Settings

_REFUSAL = "packmul does not rotate activations, and reads only rotations that lie in the weights"
_IN_WEIGHTS = ("weight_input", "weight_output")


def check(settings: Settings) -> None:
    """Refuses weights that expect their inputs or outputs to be rotated at run time."""
    # The first is GPTQModel's, and the others are AutoRound's.
    for key in ("rotation", "rotation_config", "hadamard_config"):
        if settings.get(key):
            settings.lacks(key, _REFUSAL)
    if settings.get("spinquant_config") and _is_online(settings.section("spinquant_config")):
        settings.lacks("spinquant_config", _REFUSAL)
    _check_quark(settings)
    transforms = settings.section("transform_config")
    if transforms.fields and transforms.get("config_groups") is None:
        settings.lacks("transform_config", _REFUSAL)
    for scheme in transforms.section("config_groups").sections().values():
        for use in scheme.each("apply"):
            if use.word("location") not in _IN_WEIGHTS:
                use.lacks("location", _REFUSAL)


def _check_quark(settings: Settings) -> None:
    """Quark lists its rotations among the algorithms that it ran. Old releases ran only one."""
    for step in settings.steps("algo_config"):
        name = step.word("name")
        if name in ("rotation", "quarot"):
            for online in ("r3", "r4", "online_r1_rotation"):
                if step.flag(online, name == "quarot" and online in ("r3", "r4")):
                    step.lacks(online, _REFUSAL)


def _is_online(spinquant: Settings) -> bool:
    """R2 is always multiplied into the weights, R1 may be, and R3 and R4 never are."""
    first = spinquant.flag("r1", True) and spinquant.flag("online_r1_rotation", True)
    return first or spinquant.flag("r3", False) or spinquant.flag("r4", False)
