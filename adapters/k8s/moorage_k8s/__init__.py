"""The Kubernetes adapter: it watches, translates, binds and evicts, and holds no policy."""
