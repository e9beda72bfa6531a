"""The blocking client. `_async` has the same names, and the modules beside the two what they share."""
