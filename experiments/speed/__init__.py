"""The speed benchmark, and the PyTorch versions that it compares with."""
