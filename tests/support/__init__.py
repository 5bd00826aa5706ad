"""Datasets, comparisons and process handling shared by the tests."""
