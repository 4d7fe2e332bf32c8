"""What a project keeps on disk: its annotations, its labels and its run directory."""
