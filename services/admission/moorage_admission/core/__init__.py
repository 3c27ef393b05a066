"""Admission's deciding code. It does no I/O and reads no clock."""
