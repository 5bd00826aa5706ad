"""One epoch after another: keys from the sampler, batches from workers or from this process."""
