"""The reference implementation's evaluate.py. It is `pointnet evaluate`; see --help."""

import sys

from pointnet_tf.cli.main import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
