"""What the adapter keeps of pods, job objects and related objects, and the rules between them."""
