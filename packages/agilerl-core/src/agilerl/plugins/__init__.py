"""Hook specifications, discovery and capability flags. Nothing here imports torch."""
