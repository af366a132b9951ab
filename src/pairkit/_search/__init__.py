"""Searches as operations, and what is kept between them."""
