"""Hooks into frameworks that rebuild loaders or save their state. Each leaves other loaders be."""
