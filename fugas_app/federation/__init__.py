"""Reach the clients: messages, the handshake, and the form that their data shares."""
