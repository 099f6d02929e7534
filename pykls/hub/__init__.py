"""Finding and fetching a repository's files."""
