"""The wire formats of model APIs, with no I/O: chat completions, Responses and Messages.

Chat completions is the common form. A format's ``_client`` module translates requests from it, and
decodes responses into chunks with `decoder` and `reply`. Its ``_server`` module translates requests
to it with `conversation`, and encodes chunks as a response with `serving`.
"""
