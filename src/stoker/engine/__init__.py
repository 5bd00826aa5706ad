"""The loader in the training process: indices from the sampler, and batches to the loop."""
