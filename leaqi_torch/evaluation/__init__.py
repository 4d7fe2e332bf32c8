"""Scores of a tagger on labelled data, and its mistakes."""
