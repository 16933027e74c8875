"""What looks at the job: dumps, and watchers of modules, ops and collectives."""
