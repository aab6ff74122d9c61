"""The one way in which a request is honoured, whatever kind of run it is made of."""
