"""The models that a server offers by name. Private."""
