"""The decode loop, speculation, and the stream from tokens to events."""
