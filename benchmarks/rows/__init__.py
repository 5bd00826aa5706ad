"""The groups of rows, one to a file. A file is imported only in the process that runs it."""
