"""The nodes and what is allocated on them, with drains and disruption budgets."""
