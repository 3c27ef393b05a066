"""Operators' commands for nodes, budgets and member clusters."""
