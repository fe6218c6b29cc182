"""Settings as YAML, without credentials."""

from dataclasses import asdict

import yaml

from llmtrain.config.schema import Config
from llmtrain.config.secrets import redacted


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(redacted(asdict(config)), sort_keys=False, allow_unicode=True)
