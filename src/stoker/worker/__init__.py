"""What runs inside a worker process, and the messages that reach it."""
