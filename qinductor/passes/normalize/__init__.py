"""Passes that rewrite the model's code into the forms that the patterns know. No value changes."""
