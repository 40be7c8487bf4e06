"""Gain and split points. Front ends import this package, so it must not import torch."""
