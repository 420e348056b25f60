"""The dtypes that weights and pages are stored in."""

from dataclasses import dataclass

WEIGHT_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, slots=True)
class Dtype:
    torch_name: str
    bytes: int
    precision: int  # significant bits

    @property
    def is_scaled(self) -> bool:
        """Whether each token of each head has a float32 scale beside its elements."""
        return self.bytes == 1


DTYPES = {
    "float32": Dtype("float32", 4, 24),
    "float16": Dtype("float16", 2, 11),
    "bfloat16": Dtype("bfloat16", 2, 8),
    "int8": Dtype("int8", 1, 7),
    "fp8_e4m3": Dtype("float8_e4m3fn", 1, 4),
    "fp8_e5m2": Dtype("float8_e5m2", 1, 3),
}
