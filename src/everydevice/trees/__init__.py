"""Op-tree snapshots."""
