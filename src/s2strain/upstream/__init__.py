"""All that s2strain knows of its dependencies' private names: the checked list, the reads and the patches."""
