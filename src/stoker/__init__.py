"""A drop-in replacement for PyTorch's DataLoader."""
