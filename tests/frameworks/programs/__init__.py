"""Training programs, which import their frameworks. Only a Host imports these modules."""
