"""Runs an operation or one of its derivatives: by way of the router, on a back end."""
