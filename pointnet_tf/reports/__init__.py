"""Plots, robustness curves, detection, and the log and dump formats of the TF1 reference implementation."""
