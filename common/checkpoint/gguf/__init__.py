"""GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.

Its header is translated once into a folder of Hugging Face's files, with a listing of the tensors
under Hugging Face's names. That folder then stands for the checkpoint.
"""
