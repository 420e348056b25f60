"""Optional dependencies."""

from importlib.util import find_spec

from splitserve.common.base.errors import StartupError

# A module that each extra brings.
EXTRAS = {
    "bench": "matplotlib",
    "dynamo": "dynamo",
    "gcs": "runai_model_streamer_gcs",
    "s3": "runai_model_streamer_s3",
    "ucx": "ucxx",
}


def has_extra(extra: str) -> bool:
    """It imports nothing."""
    spec = find_spec(EXTRAS[extra])
    # Any folder of that name is a namespace package, and so is Dynamo.
    return spec is not None and (extra != "dynamo" or find_spec("dynamo.frontend") is not None)


def require_extra(extra: str, purpose: str, module: str | None = None) -> None:
    """With `module`, that part of the extra will do."""
    if not (find_spec(module) if module else has_extra(extra)):
        raise StartupError(
            f"{purpose} needs the {extra} extra. Run `pip install 'splitserve[{extra}] @ URL'` "
            f"with the URL of its wheel or repository, or `uv sync --extra {extra}` in a checkout."
        )
