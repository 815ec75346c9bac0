"""Imports TF1 checkpoints: locates the files, recognizes the network and loads the weights."""
