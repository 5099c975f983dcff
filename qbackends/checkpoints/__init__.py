"""Checkpoint folders <-> models: finding and checking files, ``load`` and ``save``."""
