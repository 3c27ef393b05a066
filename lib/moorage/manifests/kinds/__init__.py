"""Custom resources that are queued by suspending them: how each is declared, and which pod sets it has."""
