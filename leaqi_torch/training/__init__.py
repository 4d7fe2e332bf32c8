"""Fitting the heads on frozen features, and fine-tuning the whole model."""
