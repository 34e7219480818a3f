"""Adaptive filters on raw signals. Nothing here imports scikit-learn."""
