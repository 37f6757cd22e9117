"""`shoal report`: one page, with no script in it and nothing to fetch."""
