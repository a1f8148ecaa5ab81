"""Write shardctl/maxtext/data from an installed MaxText: its keys, schema, models and rules.

Run it with that MaxText's interpreter (`make import-maxtext`), and read the diff.
"""

import enum
import json
import sys
import typing
import zlib
from importlib.metadata import version
from pathlib import Path

import pydantic
import yaml
from maxtext.configs import types
from omegaconf import OmegaConf

DATA = Path(__file__).parents[1] / "shardctl" / "maxtext" / "data"
CONFIGS = Path(types.__file__).parent
RULES = "logical_axis_rules"
NOT_VALUES = {RULES, "base_config"}  # rules are kept apart, with their lines
SCHEMA_WORDS = (
    "type",
    "minItems",
    "enum",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
)
# What a launch runs. The others hold examples, converters and experiments.
CHECKED_FOLDERS = [
    "layers", "models", "kernels", "trainers", "optimizers", "utils", "common", "input_pipeline",
    "integration", "inference", "multimodal", "configs",
]  # fmt: skip


def read_values(file):
    values = OmegaConf.to_container(OmegaConf.load(file), resolve=False)
    return {key: value for key, value in values.items() if key not in NOT_VALUES}


def read_rules(file):
    """Each rule as [line, name, axes], so that a finding can point into MaxText's file."""
    rules = []
    for key, node in yaml.compose(file.read_text()).value:
        if key.value != RULES:
            continue
        written = OmegaConf.to_container(OmegaConf.load(file))[RULES] or []
        for entry, (name, axes) in zip(node.value or [], written, strict=True):
            if not isinstance(axes, list):
                axes = [axes] if axes else []
            rules.append([entry.start_mark.line + 1, name, axes])
    return rules


def described(file):
    entry = {"file": str(file.relative_to(CONFIGS)), "values": read_values(file)}
    if rules := read_rules(file):
        entry["rules"] = rules
    return entry


def plain_default(field):
    default = field.get_default(call_default_factory=True)
    if isinstance(default, enum.Enum):
        return default.value
    if isinstance(default, bool | int | float | str):
        return default
    return None


def other_keys(in_base):
    """The keys that MaxText accepts but base.yml lacks, and those inside mappings."""
    keys = {"base_config": None}
    for name, field in types.MaxTextConfig.model_fields.items():
        if name not in in_base and name != RULES:
            keys[name] = plain_default(field)
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            for inner, inner_field in kind.model_fields.items():
                keys[f"{name}.{inner}"] = plain_default(inner_field)
    return dict(sorted(keys.items()))


def keys_of_rl():
    """Those that only the config of the RL trainer has."""
    fields = types.RLConfig.model_fields
    own = sorted(fields.keys() - types.MaxTextConfig.model_fields.keys())
    return {name: without_prose(plain_default(fields[name])) for name in own}


def without_prose(value):
    """Prompts and templates decide no array."""
    if isinstance(value, dict):
        return {key: without_prose(item) for key, item in value.items()}
    if isinstance(value, str) and " " in value:
        return ""
    return value


def configs():
    """The configs for post-training and inference, and the modules that LoRA adapts."""
    files = {}
    for folder in ("post_train", "inference"):
        for file in sorted((CONFIGS / folder).glob("*.yml")):
            entry = described(file)
            entry["values"] = without_prose(entry["values"])
            if parent := OmegaConf.load(file).get("base_config"):
                entry["values"]["base_config"] = parent
            files[entry["file"]] = entry
    return {"lora": files.pop("post_train/lora_module_path.yml")["values"], "files": files}


def models():
    """Every name that MaxText accepts or has a file for. One without a file is null."""
    found = {}
    for name in typing.get_args(types.ModelName):
        if not name.endswith("-Instruct") and name != "default":
            found[name] = None
    accepted = set(found)
    for file in sorted((CONFIGS / "models").rglob("*.yml")):
        found[file.stem] = described(file) | {"accepted": file.stem in accepted}
    return dict(sorted(found.items()))


def alternatives(entry, definitions):
    """A key's JSON Schema as a flat list of the values that it may have."""
    if "$ref" in entry:
        return alternatives(definitions[entry["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in entry:
        return [each for inner in entry["anyOf"] for each in alternatives(inner, definitions)]
    kept = {word: entry[word] for word in SCHEMA_WORDS if word in entry}
    if "const" in entry:
        kept["enum"] = [entry["const"]]
    if entry.get("items"):
        kept["items"] = alternatives(entry["items"], definitions)
    return [kept]


def value_schema(config_class):
    """Each key's type, choices and range. Left out are those that MaxText converts by hand."""
    schema = config_class.model_json_schema()
    definitions = schema["$defs"]
    validators = config_class.__pydantic_decorators__.field_validators.values()
    converted = {key for each in validators for key in each.info.fields}
    found = {}
    for key, entry in schema["properties"].items():
        if key in converted:
            continue
        found[key] = alternatives(entry, definitions)
        nested = definitions.get(entry.get("$ref", "").rpartition("/")[2], {})
        for inner, inner_entry in nested.get("properties", {}).items():
            found[f"{key}.{inner}"] = alternatives(inner_entry, definitions)
    return found


def schema():
    values = value_schema(types.RLConfig) | value_schema(types.MaxTextConfig)
    return {key: values[key] for key in sorted(values) if values[key] != [{}]}


def checksums():
    """By these a checkout is told from the release."""
    found = {}
    for folder in CHECKED_FOLDERS:
        for file in sorted((CONFIGS.parent / folder).rglob("*")):
            if file.suffix in (".py", ".yml"):
                found[file.relative_to(CONFIGS.parent).as_posix()] = zlib.crc32(file.read_bytes())
    return found


def retired_keys(accepted):
    """Old configs still hold the keys that earlier releases had."""
    earlier = json.loads((DATA / "keys.json").read_text())
    known = {*earlier["base"], *earlier["other"], *earlier["retired"]}
    return sorted(known - accepted)


def as_text(value, depth=0):
    """JSON with one key or rule to a line, so that a diff shows what changed."""
    if isinstance(value, dict) and value:
        lines = [f"{json.dumps(key)}: {as_text(item, depth + 1)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list) and value and (depth <= 1 or isinstance(value[0], list)):
        lines = [json.dumps(item) for item in value]
        opening, closing = "[]"
    else:
        return json.dumps(value)
    indent = " " * depth
    body = ",\n".join(f"{indent} {line}" for line in lines)
    return f"{opening}\n{body}\n{indent}{closing}"


def main(folder):
    base = read_values(CONFIGS / "base.yml")
    other = other_keys(base)
    rule_sets = {"base": {"file": "base.yml", "values": {}}}
    rule_sets["base"]["rules"] = read_rules(CONFIGS / "base.yml")
    for file in sorted((CONFIGS / "custom_mesh_and_rule").glob("*.yml")):
        rule_sets[file.stem] = described(file)
    keys = {
        "release": version("maxtext"),
        "base": dict(sorted(base.items())),
        "other": other,
        "rl": keys_of_rl(),
        "not_in_rl": sorted(types.MaxTextConfig.model_fields.keys() - types.RLConfig.model_fields),
        "retired": retired_keys({*base, *other, RULES}),
    }
    contents = {"keys": keys, "models": models(), "rules": rule_sets, "configs": configs()}
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(as_text(content) + "\n")
    for name, content in {"schema": schema(), "checksums": checksums()}.items():
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else DATA)
