"""Runs work in a child process, and keeps timings apart from all other work."""
