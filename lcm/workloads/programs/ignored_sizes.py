"""The sizes in a config that its model never reads. transformers keeps any key, and builds its defaults."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

_SIZE = re.compile(r"^(n|num|d)_|layer|head|size|dim|expert|width|depth|hidden|embd|vocab|block|rank")
_USUAL_NAMES = {
    "layer|depth|block": "num_hidden_layers",
    "kv_head|key_value": "num_key_value_heads",
    "heads?$": "num_attention_heads",
    "^(d_model|n_embd|dim|width|hidden_dim|embed_dim)$": "hidden_size",
    "d_ff|ffn|mlp|inner": "intermediate_size",
}
_NAMED = 5


def ignored_sizes(fields: Mapping[str, Any], config: Any, model: Any) -> list[str]:
    """A remark on them, if there are any. `config` is what transformers made of `fields`."""
    kinds = {type(module) for module in model.modules()}
    modules = {kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models.")}
    found = list(
        _ignored(fields, config, "".join(inspect.getsource(sys.modules[name]) for name in modules), "")
    )
    if not found:
        return []
    more = f", and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return [f"The model that transformers builds ignores the config's {', '.join(found[:_NAMED])}{more}."]


def _ignored(fields: Mapping[str, Any], config: Any, code: str, prefix: str) -> Iterator[str]:
    declared, text = inspect.signature(type(config)).parameters, config.get_text_config()
    own_code = inspect.getsource(sys.modules[type(config).__module__])
    for key, value in fields.items():
        if key in config.sub_configs and isinstance(value, Mapping):
            if hasattr(part := getattr(config, key), "sub_configs"):
                yield from _ignored(value, part, code, f"{prefix}{key}.")
        elif type(value) is not int or not _SIZE.search(key) or key in declared or hasattr(type(config), key):
            continue
        elif text is not config and hasattr(text, key):
            if getattr(text, key) != value:
                yield f"{prefix}{key} = {value} (its text model has {getattr(text, key)})"
        elif key not in config.attribute_map and not _is_read(key, code, own_code):
            usual = [name for pattern, name in _USUAL_NAMES.items() if re.search(pattern, key)]
            near = difflib.get_close_matches(key, list(declared), 1, 0.8) or usual * (key.count("_") < 3)
            meant = next((name for name in near if type(getattr(text, name, None)) is int), None)
            if meant is None:
                yield f"{prefix}{key} = {value}"
            elif getattr(text, meant) != value:
                yield f"{prefix}{key} = {value} (it has {meant} = {getattr(text, meant)})"


def _is_read(key: str, model_code: str, config_code: str) -> bool:
    """Some models read keys that their config does not declare, and some only when they run."""
    name = re.escape(key)
    return bool(
        re.search(rf"""config(\.{name}\b|, ["']{name}["'])""", model_code)
        or re.search(rf"""(self\.{name}\b|["']{name}["'])""", config_code)
    )
