"""`moorage doctor`: checks a cluster before and after an install, and changes nothing."""
