"""Runs files, videos and cameras through a model, tracks what it finds, and writes the results."""
