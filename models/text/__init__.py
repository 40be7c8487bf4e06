"""Words and languages. Front ends import this package, so it must not import torch."""
