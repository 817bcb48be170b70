"""What `verify` checks against the literal formula."""
