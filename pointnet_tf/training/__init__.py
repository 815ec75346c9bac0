"""The trainer, with its data pipeline, loss, optimizers, recipes, callbacks and checkpoints."""
