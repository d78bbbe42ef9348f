"""A forward pass over a batch's real tokens alone, laid end to end. Only attention sees them as rows."""
