"""Labeled data, from a directory or arrays to training examples.

1. `registry.open_dataset` asks each of the `layouts` to recognize the data. A benchmark's layout returns a complete
   `DatasetSpec`. For a user's data it returns a `Listing`, from which `user_data` derives the columns and classes.
2. `splits` selects the training, validation and test records, and keeps copies (`digests`) on one side.
3. `fitting` fits the preprocessor on the training records.
4. `LabeledDataset` applies it through the `cache`, and `ExampleDataset` samples the network's inputs.
"""
