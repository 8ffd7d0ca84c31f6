"""From a `Config` to a running trainer: `plan` checks before any rank starts, and `rank` does the work."""
