"""The Responses API, to the Open Responses specification, and its store."""
