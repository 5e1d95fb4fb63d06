"""The op record, the call, and the one custom VJP that serves every op."""
