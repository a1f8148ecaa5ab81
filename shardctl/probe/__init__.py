"""Runs in the user's interpreter (Python 3.10 or later), imports nothing else of shardctl, and answers in JSON."""
