"""The command line: one file for each command. None imports Paddle until its arguments have been checked."""
