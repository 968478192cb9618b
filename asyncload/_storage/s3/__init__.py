"""S3: the fast path, and s3fs for whatever that does not support."""
