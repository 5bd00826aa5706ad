"""Samplers that split an epoch over ranks, and can resume it on another number of them."""
