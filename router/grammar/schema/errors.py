"""Why a schema is refused."""


class SchemaError(Exception):
    """The schema is malformed, or cannot be enforced exactly. The message names the keyword."""
