from xlatune.data.formats.schema import Schema
from xlatune.data.sources.resolve import from_name


def named_source(name, split, config):
    return from_name(name, split, config, Schema(config.for_tokens()))
