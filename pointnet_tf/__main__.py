"""`python -m pointnet_tf` is the `pointnet` command."""

from pointnet_tf.cli.main import main

main()
