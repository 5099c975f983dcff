"""GGUF, llama.cpp's container: one file, or its shards, with the settings and the tokenizer inside.

``header`` reads a file's table of contents. ``settings``, ``names`` and ``vocabulary`` translate it
to transformers' terms and back, and ``reading`` and ``writing`` put those together.
"""
