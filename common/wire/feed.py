"""What both ends of a token feed agree on. `FeedRequest` has the rules."""

FEED_WINDOW = 64  # messages that the router has yet to get
CALL_WINDOW = 256 * 1024  # bytes of one call that its client has yet to read
END_OF_CALL = b""
