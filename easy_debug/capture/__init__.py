"""Recording inside the job."""
