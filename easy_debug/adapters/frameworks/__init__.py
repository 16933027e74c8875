"""One file a framework. An adapter that is put in this folder is found and used."""
