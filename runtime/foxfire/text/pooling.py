"""From a text's token vectors to one vector. These are the ways, as a model's files state them."""

from collections.abc import Sequence
from dataclasses import dataclass

from foxfire.text.files import CONFIG, MODULES, USUAL_POOLING, TextFiles, bad_file

POOLED_OUTPUT = "foxfire.pooled"

# Older files have a switch for each mode. The results of those that are on are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLINGS = tuple(_SWITCHES.values())


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str]
    includes_prompt: bool = True

    @classmethod
    def read(cls, files: TextFiles) -> "Pooling | None":
        """None if the files do not say."""
        listed = [folder for kind, folder in files.modules() or () if kind == "Pooling"]
        name = f"{listed[0] if listed else USUAL_POOLING}/{CONFIG}"
        if files.find(name) is None:
            if listed:
                raise bad_file(MODULES, f"it names the pooling in {name}, which is missing")
            return None
        config = files.settings(name)
        if unknown := [key for key in config if key.startswith("pooling_mode_") and key not in _SWITCHES]:
            raise bad_file(name, f"{unknown[0]!r} is none of {', '.join(_SWITCHES)}")
        modes = config.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if config.typed(key, bool)]
        modes = modes if isinstance(modes, list) else [modes]
        if not modes or not all(mode in POOLINGS for mode in modes):
            raise bad_file(name, f"'pooling_mode' must be among {', '.join(POOLINGS)}, got {modes or 'none'}")
        return cls(modes, config.typed("include_prompt", bool) is not False)
