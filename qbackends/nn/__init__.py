"""The modules that stand in a user's model."""
