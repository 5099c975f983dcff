"""Where a checkpoint's settings and tensors are stored, whatever format the layers are in."""
