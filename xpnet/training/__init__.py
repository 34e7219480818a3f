"""Epochs, row order and progress, around any runner."""
