"""Serving as engines do it. Nothing here touches a tensor."""
