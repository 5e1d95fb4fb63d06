"""The order of a plan's steps, and the barriers that hold XLA to it."""
