"""Settings as YAML."""

from dataclasses import asdict

import yaml

from llmtrain.config.schema import Config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
