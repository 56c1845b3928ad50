"""Settings whose value is a mapping of further ones."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xlatune.config.refusals import refuse
from xlatune.config.values import coerce
from xlatune.errors import UserError, first_line


def mapping(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.endswith(".json"):
        try:
            value = json.loads(Path(value).read_text())
        except (OSError, ValueError) as error:
            raise UserError(f"{name}: cannot read {value}: {first_line(error)}") from None
    return coerce(name, value, dict[str, Any] | None) or {}


def only(name: str, given: Mapping[str, Any], known: str) -> None:
    if unknown := sorted(str(key) for key, value in given.items() if key not in known.split() and value is not None):
        refuse(f"xlatune cannot honour {', '.join(unknown)} in {name}. Remove {'them' if unknown[1:] else 'it'}.")


def four_bit_settings(quantisation: Any) -> dict[str, Any]:
    """Of a BitsAndBytesConfig."""
    if not getattr(quantisation, "load_in_4bit", False) or set(quantisation.llm_int8_skip_modules or ()) - {"lm_head"}:
        raise UserError("quantization_config must be a BitsAndBytesConfig with load_in_4bit, and no modules to skip.")
    return {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": quantisation.bnb_4bit_quant_type,
        "use_bnb_nested_quant": quantisation.bnb_4bit_use_double_quant,
    }
