"""Parakeet: a full-context FastConformer with a TDT, RNN-T or CTC head."""
