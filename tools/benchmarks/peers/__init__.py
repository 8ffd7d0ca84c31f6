"""The peers, which run in an environment of their own and import nothing of sslrun."""
