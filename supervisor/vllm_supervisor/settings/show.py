"""Shows the settings in force, each with its source, as JSON and for people."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vllm_supervisor.model.settings import DEFINITIONS, NAMES
from vllm_supervisor.model.text import REDACTED, printable, redact, secrets_in
from vllm_supervisor.settings.loader import Loaded


def document(loaded: Loaded, root: Path, hidden: Collection[str] = ()) -> dict[str, Any]:
    shown, hidden = {}, {*hidden, *secrets_in(dict(loaded.settings.standby_env))}
    for name, field in NAMES.items():
        default = str(root) if field == "state_dir" else DEFINITIONS[field].default_text
        value, source = loaded.given.get(field) or (default, "default")
        value = REDACTED if value and DEFINITIONS[field].is_secret else value
        shown[name] = {
            "value": None if value is None else redact(value, hidden),
            "source": source,
        }
    rules = [
        {
            "name": rule.name,
            "pattern": rule.pattern.pattern,
            "kind": rule.kind,
            "flags": redact(" ".join(rule.flags), hidden),
            "env": {name: redact(value, secrets_in(rule.env)) for name, value in rule.env.items()},
        }
        for rule in loaded.settings.rules
    ]
    return {"settings": shown, "rules": rules, "state_root": str(root)}


def summary(config: Mapping[str, Any]) -> str:
    lines = [
        f"{name:<22} {entry['value'] or '-'}"
        + f"  (from {entry['source']})" * (entry["source"] != "default")
        for name, entry in config["settings"].items()
    ]
    for rule in config["rules"]:
        cure = " ".join(
            [*(f"{name}={value}" for name, value in rule["env"].items()), rule["flags"]]
        )
        lines.append(f"{'rule':<23}{rule['name']}: /{rule['pattern']}/ is {rule['kind']}; {cure}")
    return "\n".join(printable(line.rstrip("; ")) for line in lines)
