"""Worker processes: starting them, what they run, and watching over them."""
