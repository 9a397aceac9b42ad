"""Running one range of layers on several ranks at once."""
