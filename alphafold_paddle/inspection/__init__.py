"""What we read in a user's file, as facts that can be printed or given as JSON. Paddle is not needed."""
