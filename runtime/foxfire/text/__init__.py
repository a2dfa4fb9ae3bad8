"""Text models in this process."""
