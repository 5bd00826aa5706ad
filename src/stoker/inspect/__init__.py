"""Finds what a dataset holds, without reading or running its code."""
