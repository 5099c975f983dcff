"""Reading checkpoints into models and writing models to checkpoints: ``load`` and ``save``.

A load goes this way. ``containers`` open the files, and ``checkpoint`` groups their tensors into
layers and finds the format. ``source`` builds the empty model, and ``matching`` finds the stored
tensors for each of its own, by their ``routes``. ``restoring`` puts the quantized layers in, and
the loop in ``model.quantize`` does the rest.

A save goes this way. ``stored_model`` gives the model's tensors their stored names, and
``describing`` tells the formats what the model holds, so that ``save`` can choose one. Then
``containers.writing`` replaces the folder in one step.
"""
