"""One file a rule. A rule that is put in this folder is found and run."""
