"""The methods that train a session and encode images with it."""
