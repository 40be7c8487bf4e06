"""Speech models: the families, and the layers, decoders and batching that they share.

Front ends import `types`, `audio` and `text`, so those must not import torch.
"""
