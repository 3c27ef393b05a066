"""Shadow mode: another scheduler decides, and admission follows it and compares."""
