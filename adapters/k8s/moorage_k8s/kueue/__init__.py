"""Living beside Kueue, taking a cluster over from it, and handing it back."""
