"""What the report and the warnings say about a rewritten graph."""
