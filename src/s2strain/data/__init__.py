"""Reading pairs of texts from files as people save them, and tokenising them once."""
