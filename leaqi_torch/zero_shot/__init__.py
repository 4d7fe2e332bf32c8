"""Soft labels from the names, descriptions and examples of the labels, before any answer."""
