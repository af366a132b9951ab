"""Losses between point clouds."""
