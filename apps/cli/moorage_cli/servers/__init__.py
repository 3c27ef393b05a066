"""Commands that install, secure and run the services."""
