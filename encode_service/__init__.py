"""The encode service: turns images into the features that a prompt takes."""
