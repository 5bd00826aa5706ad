"""Turns keys into a batch. The same code runs in workers and in the training process."""
