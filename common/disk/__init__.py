"""The disk cache: prefixes in files, which outlive workers and serve any layout.

`names` says which files make up a prefix, `folder` keeps them, `pages` is a rank's part of reading
and writing one, and `tier` decides when to.
"""
