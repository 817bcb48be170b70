"""Passes over the rows, and small algebra."""
