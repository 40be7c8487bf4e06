"""What is particular to each model family."""
