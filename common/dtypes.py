"""The dtypes that weights and pages are stored in, named as torch names them."""

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
