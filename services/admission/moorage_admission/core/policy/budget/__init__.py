"""The policy of GPU-time budgets: funded starts, time slicing and promises."""
