"""From a recording to a report, with no process, clock or file."""
