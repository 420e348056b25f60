"""Reads OpenAI's streams."""


def data_of(lines):
    """Of each event. Its other lines have its resume point."""
    return (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
