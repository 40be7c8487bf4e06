"""Device memory: one budget, preallocated pools, leases, CUDA graphs and out-of-memory recovery."""
