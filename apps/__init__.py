"""One file a command. Installed as sslrun.apps."""
