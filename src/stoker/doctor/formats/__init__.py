"""A report for a terminal, a program, a browser or Perfetto."""
