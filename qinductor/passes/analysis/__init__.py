"""Questions that the passes ask about Dynamo's graph."""
