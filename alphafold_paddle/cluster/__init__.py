"""Running a job where processes fail: restarting it, and taking a place from Slurm. Paddle is not needed."""
