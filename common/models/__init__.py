"""The decoder and its layers, which run any `ModelSpec` on any kernel back end.

It uses `parallel` and below. It is handed its pages, and knows nothing of requests.
"""
