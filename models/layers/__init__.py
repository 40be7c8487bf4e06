"""Neural network layers and fused operations that the model families share."""
