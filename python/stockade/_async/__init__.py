"""The client for asyncio. `_sync` has the same names, and the modules beside the two what they share."""
