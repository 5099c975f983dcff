"""Reading checkpoints into models and writing models to checkpoints: ``load`` and ``save``."""
