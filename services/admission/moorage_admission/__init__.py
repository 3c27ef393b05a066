"""The admission service: who runs next."""
