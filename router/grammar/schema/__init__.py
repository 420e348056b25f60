"""Rewrites a JSON schema as a Lark grammar that allows its instances and nothing else.

llguidance's own reader of schemas rounds bounds to doubles, and knows no negation, look-ahead or
`propertyNames`. Its Lark can say all of that. `keywords` reads a schema as `shapes`, `solver`
combines them, and `rules` writes them out.
"""
