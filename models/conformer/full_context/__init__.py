"""The FastConformer encoder in which every frame attends to its whole clip, as in Parakeet."""
