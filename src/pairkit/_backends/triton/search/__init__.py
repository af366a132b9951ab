"""The ways to find the candidates for each point's nearest neighbors."""
