"""Python steps: a repository's model.py, run in processes of its own."""
