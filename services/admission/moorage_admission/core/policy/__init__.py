"""Who goes next and who may be evicted, under quota and under budgets."""
