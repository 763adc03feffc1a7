"""A run's log folder as one HTML page, with no script and nothing to fetch. It needs no Paddle."""
