"""Kueue's Workload objects, which mirror Moorage's decisions and carry holds and admission checks back."""
