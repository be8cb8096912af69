"""What quantizing costs a model in accuracy, found by running the user's own calls in eager mode."""
