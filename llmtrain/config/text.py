"""Settings as YAML."""

from dataclasses import asdict

import yaml

from llmtrain.config.schema import Config
from llmtrain.config.validate import to_config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def from_yaml(text: str) -> Config:
    return to_config(yaml.safe_load(text))
