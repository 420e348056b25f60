"""Tells faults in the code from faults in its input."""

# Raised by a wrong call, as after a library changes its API. A catch-all around a library lets
# these through first, so that they end in a traceback and not in advice to the user.
BUGS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
