"""Commands that list, describe and add up."""
