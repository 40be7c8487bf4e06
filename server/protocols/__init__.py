"""Wire formats and error mapping, with one package for each protocol."""
