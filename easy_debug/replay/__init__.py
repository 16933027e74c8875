"""`verify`: replays a run on a reference model, which is handed the values of the job at every module."""
