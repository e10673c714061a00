"""What reaches beyond torch: other processes, pinned pages and the C entry points."""
