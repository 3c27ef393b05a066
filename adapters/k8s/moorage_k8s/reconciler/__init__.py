"""Keeps the cluster and admission in step: reports what is there, and carries decisions out."""
