"""From logits to tokens: parameters, penalties, grammars and the draw.

It uses `parallel` and below.
"""
