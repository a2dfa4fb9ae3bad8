"""Each way of storing a model in fewer bits."""
