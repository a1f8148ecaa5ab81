"""Sources that run code, in a child process and in the user's own interpreter."""
