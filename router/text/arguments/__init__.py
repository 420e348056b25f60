"""The arguments of a tool call, between JSON and the notation in which a model writes them.

A reader passes on JSON piece by piece as the model writes. The closing brace comes last, and only
if all before it was well formed, so the arguments of an incomplete call never parse.
"""
