"""What each queue uses and has used, and the arithmetic of quota."""
