"""Helpers for the tests of `evaluate` and its reports."""


def read_tree(directory):
    """Return the bytes of each file below `directory`, and None for every other entry, by relative path."""
    paths = directory.rglob("*")
    return {str(path.relative_to(directory)): path.read_bytes() if path.is_file() else None for path in paths}
