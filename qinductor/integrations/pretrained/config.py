"""What both libraries take as ``quantization_config``, and write to a model's ``config.json``."""

import json
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any


class Method(str, Enum):
    QINDUCTOR = "qinductor"


class QinductorConfig:
    """Has ``from_pretrained`` quantize layers as it loads them. It takes the options of ``quantize_``."""

    quant_method = Method.QINDUCTOR

    def __init__(self, **options: Any) -> None:
        from qinductor.inplace.quantizer import Quantizer  # it imports Inductor

        self.options = Quantizer.read(options).as_json()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "QinductorConfig":
        return cls(**{name: value for name, value in values.items() if name != "quant_method"})

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method.value, **self.options}

    to_diff_dict = to_dict

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True) + "\n"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QinductorConfig) and self.options == other.options

    def __repr__(self) -> str:
        return f"QinductorConfig({', '.join(f'{name}={value!r}' for name, value in self.options.items())})"
