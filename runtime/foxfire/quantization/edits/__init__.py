"""The edits to a model that the modes share."""
