"""Certificates and tokens, made as an operator makes them."""

import grpc

from tests.support.commands import succeed

ROLES = ("viewer", "member", "manager", "admin", "service")


class Secrets:
    def __init__(self, folder):
        succeed("access", "init", folder)
        self.folder, self.ca, self.access = folder, folder / "ca.crt", folder / "access.csv"
        self.flags = f"--tls={folder}", f"--access={self.access}"
        self.admin = (folder / "admin.token").read_text().strip()

    def grant(self, *words):
        return succeed("access", "grant", *words, "--access", self.access).strip()

    def env(self, server, token):
        return {"MOORAGE_SERVER": server.grpc, "MOORAGE_CA": str(self.ca), "MOORAGE_TOKEN": token}

    def channel(self, address, certified_by=None):
        own = [(certified_by.folder / name).read_bytes() for name in ("tls.key", "tls.crt")] if certified_by else ()
        trust = grpc.ssl_channel_credentials(self.ca.read_bytes(), *own)
        return grpc.secure_channel(address, trust, [("grpc.enable_http_proxy", 0)])
