"""The `pointnet` command: from flags to settings."""
