"""Evaluation and calibration of steered models."""
