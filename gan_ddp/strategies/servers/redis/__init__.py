"""An asynchronous parameter server, through Redis."""
