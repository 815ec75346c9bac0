"""The reference implementation's train.py. It is `pointnet train`; see --help."""

import sys

from pointnet_tf.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
