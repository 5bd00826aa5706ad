"""Looks at a dataset before workers start, for what copying it into them would break."""
