"""The forms that a loss can take."""
