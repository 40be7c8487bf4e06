"""Greedy decoding of encoder frames on the device: RNN-T, CTC and keyword boosting."""
