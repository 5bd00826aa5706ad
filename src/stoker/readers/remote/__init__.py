"""Reading from S3 and HTTP servers."""
