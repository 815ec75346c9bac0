"""Speed and accuracy measurements. Run them as modules, from the repository root."""
