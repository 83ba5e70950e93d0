"""Fetches the images that messages reference by URI, from local files or S3."""
