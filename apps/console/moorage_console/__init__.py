"""The web pages: a client of the gRPC API that draws on the server."""
