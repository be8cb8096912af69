"""What qinductor records in a file's metadata, where names and shapes would leave a reader in doubt."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

from qinductor.checkpoints.container import parse_object
from qinductor.reporting import CheckpointError

KEY = "qinductor"


@dataclass(frozen=True)
class Notes:
    # The model's own tensors that are named like parts of a weight: the model's name for each in the file.
    own: dict[str, str] = field(default_factory=dict)
    float32: list[str] = field(default_factory=list)  # the weights that the model keeps in float32
    model_dtypes: bool = False  # whether each tensor has the type that it had in a library's model

    @classmethod
    def read(cls, metadata: Iterable[Mapping[str, str]]) -> "Notes":
        own: dict[str, str] = {}
        float32, model_dtypes = [], False
        for text in dict.fromkeys(file[KEY] for file in metadata if KEY in file):
            given = {**asdict(cls()), **parse_object(text, f"the metadata {KEY!r}")}
            is_sound = isinstance(given["own"], dict) and isinstance(given["float32"], list)
            if not is_sound or any(type(x) is not str for x in (*given["own"].values(), *given["float32"])):
                raise CheckpointError(f"qinductor: the metadata {KEY!r} is damaged: {text:.200}")
            own |= given["own"]
            float32 += given["float32"]
            model_dtypes |= given["model_dtypes"] is True
        return cls(own, float32, model_dtypes)

    @property
    def metadata(self) -> dict[str, str]:
        given = {key: value for key, value in asdict(self).items() if value}
        return {KEY: json.dumps(given)} if given else {}
